"""A model's artifacts side by side: the table, the gates, the charts, and how they ran on each device."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from stages.lib.declare.metrics import COSINE, LATENCY, SIZE, SQNR, Metric, headline
from stages.lib.declare.notices import Notice
from stages.report.markup import Content, Html, Point, counted, join, panel, scatter, signed, table, tag, written
from stages.report.results import COLORS, Model, Target
from stages.verdict.settings import FRAME_RATE, PEAK_MEMORY
from stages.verdict.verdict import Device, Outcome, float_value, gated_metric

BOUNDS = {
    "min": "at least {}",
    "max": "at most {}",
    "max_drop": "within {} of float",
    "max_regression": "within {} of the base revision",
}
PILLS = {True: ("span.pill.pass", "pass"), False: ("span.pill.fail", "fail"), None: ("span.pill", "not judged")}
NOTE = (
    "Latency is the median by the wall clock, for head, body and tail, without preprocessing and decoding. "
    "Memory is that of the whole process, Python included."
)


def float_metrics(model: Model) -> dict[str, Any]:
    found = {name: float_value(model.fullest.metrics, metric) for name, metric in model.metrics.items()}
    timings = [target.metrics["float_latency_ms"] for target in model.targets if "float_latency_ms" in target.metrics]
    return found | {
        "size_bytes": model.source.get("size_bytes"),
        "latency_ms": statistics.median(timings) if timings else None,
    }


def comparison(model: Model) -> Html:
    columns = [metric for metric in model.metrics.values() if metric.in_report and model.has(metric.name)]
    if columns and columns[0] == SQNR:
        # With no task to give a score, the second measure of the raw outputs is worth its room.
        columns.insert(1, COSINE)
    reference = float_metrics(model)
    figures = (_float_cell(model, metric, reference[metric.name]) for metric in columns)
    rows: list[list[Content]] = [[_name("float", "float", "the source model"), *figures, None]]
    for target in model.targets:
        other = target.metrics.get("holdout_id") not in (None, model.fullest.metrics.get("holdout_id"))
        kind = target.kind + (f"; scored on a different set of {target.metrics['samples']} samples" if other else "")
        name = _name(tag("a", target.name, href=f"#target-{target.name}"), target.color, kind)
        main = headline(model.metrics.values(), target.metrics)
        rows.append([name, *(_cell(target, metric, reference, metric == main) for metric in columns), status(target)])
    notes = [metric.meaning for metric in columns if metric.meaning]
    if any("margin" in target.metrics for target in model.targets):
        notes.append("After \N{PLUS-MINUS SIGN} comes the margin of a 95% interval on the change from float.")
    if cpus := sorted({target.metrics["cpu"] for target in model.targets if "cpu" in target.metrics}):
        notes.append(
            f"Latency is on one thread of {' and '.join(cpus)}, which built this, and is not a device's. "
            "Each artifact was timed in turns with float, in its own runtime."
        )
    if runtimes := sorted({target.metrics["timed_in"] for target in model.targets if "timed_in" in target.metrics}):
        notes.append(f"In {' and '.join(runtimes)}, that is the saved file alone, without any head or tail.")
    notes += dict.fromkeys(target.caveat for target in model.targets if target.caveat)
    header = ["Artifact", *(metric.title for metric in columns), "Verdict"]
    return join(table(header, rows, "scores"), tag("p.note", " ".join(notes)))


def _name(name: str, color: str, kind: str) -> Html:
    return join(tag(f"span.dot.{color}"), tag("b", name), tag("small", kind))


def _float_cell(model: Model, metric: Metric, value: float | None) -> Html:
    """Float is timed anew beside each artifact, so it may have several figures."""
    timings = sorted(t.metrics["float_latency_ms"] for t in model.targets if "float_latency_ms" in t.metrics)
    if metric.name != "latency_ms" or not timings or written(metric, timings[0]) == written(metric, timings[-1]):
        return _figure(metric, value)
    return tag("span", f"{written(metric, timings[0]).removesuffix(' ms')} to {written(metric, timings[-1])}")


def _cell(target: Target, declared: Metric, reference: dict[str, Any], is_headline: bool) -> Html:
    metric = declared.name
    value, beside = target.metrics.get(metric), None
    if value is not None and metric == "size_bytes" and reference[metric]:
        beside = f"{value / reference[metric]:.0%} of float"
    elif value is not None and metric == "latency_ms":
        timed_beside = written(declared, target.metrics["float_latency_ms"])
        beside = f"{target.metrics['speedup']:.2f}\N{MULTIPLICATION SIGN} speed of float at {timed_beside}"
    elif value is not None and f"float_{metric}" in target.metrics:
        beside = signed(value - target.metrics[f"float_{metric}"])
    if is_headline and target.metrics.get("margin") is not None:
        beside = f"{beside or ''} \N{PLUS-MINUS SIGN} {target.metrics['margin']:.2f}".replace("±0 ", "0 ").strip()
    failed = any(verdict.metric == metric for verdict in target.verdict.failed_gates)
    cell = _with_note(_figure(declared, value, failed), beside or "")
    return tag("s", cell) if target.is_void and value is not None and not declared.is_cost else cell


def _figure(metric: Metric, value: float | None, failed: bool = False) -> Html:
    return tag("span.missed" if failed else "span.absent" if value is None else "span", written(metric, value))


def status(target: Target) -> Html:
    pills = [tag("span.pill.fail", fault) for fault in target.faults]
    if failed := len(target.verdict.failed_gates):
        pills.append(tag("span.pill.fail", f"{failed} of {counted(len(target.judged), 'gate')} failed"))
    return join(pills or (tag("span.pill.pass", "passed") if target.metrics else tag("span.pill", "not built")))


def alerts(notices: Iterable[Notice]) -> Content:
    """The reasons for failing come first. Targets with the same message share one line."""
    concerned: dict[tuple[bool, str], list[str]] = {}
    for notice in sorted(notices, key=lambda notice: not notice.fails):
        concerned.setdefault((notice.fails, notice.message), []).append(notice.target)
    lines = []
    for (fails, message), names in concerned.items():
        text = (tag("code", part) if index % 2 else part for index, part in enumerate(message.split("`")))
        lines.append(tag("li.fail" if fails else "li", tag("b", ", ".join(names)), ": ", text))
    return tag("ul.alerts", lines) if lines else None


def gates(model: Model) -> Content:
    rows = [_gate_row(model, verdict) for target in model.targets for verdict in target.verdict.gates]
    header = ("Verdict", "Artifact", "Gate", "Measured")
    return panel("Gates", "", table(header, rows, "gates"), wide=True)


def _gate_row(model: Model, verdict: Outcome) -> list[Content]:
    metric, (device, _, name) = gated_metric(model.metrics.values(), verdict.metric), verdict.metric.rpartition(".")
    title = metric.title if name == metric.name else f"The float model's {metric.title}"
    title += f" on {device}" if device else ""
    gate = BOUNDS[verdict.bound].format(written(metric, verdict.limit))
    return [
        tag(*PILLS[verdict.passed]),
        verdict.target,
        f"{title} {gate}",
        (written(metric, verdict.value), tag("span.note", f" · {verdict.note}") if verdict.note else None),
    ]


def trade_offs(model: Model) -> Content:
    return _charts([model])


def across_models(models: Sequence[Model]) -> Content:
    """One pair of charts for each set of models that were scored against the same labels."""
    by_holdout: dict[tuple[str, str], list[Model]] = {}
    for model in models:
        if (main := _main(model)) and main.needs_labels and "holdout_id" in model.fullest.metrics:
            by_holdout.setdefault((model.fullest.metrics["holdout_id"], main.name), []).append(model)
    return [
        tag(
            "section",
            tag("h2", "Side by side"),
            tag("p.note", f"{', '.join(model.name for model in group)} share a holdout, so their scores compare."),
            tag("div.card", tag("div.panels", _charts(group))),
        )
        for group in by_holdout.values()
        if len(group) > 1
    ]


def _main(model: Model) -> Metric | None:
    return headline(model.metrics.values(), {name for name in model.metrics if model.has(name)})


def _charts(models: Sequence[Model]) -> Content:
    """With several models, each has a colour, and no line marks float."""
    if (main := _main(models[0])) is None:
        return []
    accuracy, is_alone = main.name, len(models) == 1
    name = main.title + (f" ({main.unit})" if main.unit else "")
    everyone: list[tuple[str, str, dict[str, Any]]] = []
    for index, model in enumerate(models):
        everyone.append(("float" if is_alone else f"{model.name} float", "float", reference := float_metrics(model)))
        for target in (target for target in model.targets if not target.is_void):
            color = (target.color if is_alone else f"c{index % COLORS}") + ".failed" * (not target.verdict.passed)
            everyone.append((target.name, color, _shifted_to_reference(target, accuracy, reference)))
    note = f"{'Down' if main.lower_is_better else 'Up'} and to the left is better."
    note += " A bar is the margin on the change from float." * any(each.get("margin") for _, _, each in everyone)
    note += " A hollow point fails its verdict." * any(color.endswith(".failed") for _, color, _ in everyone)
    size_axis = ("size (MB)", 1e6) if (reference["size_bytes"] or 0) >= 1e6 else ("size (kB)", 1e3)
    panels = []
    for cost, (title, unit) in {LATENCY: ("latency (ms)", 1.0), SIZE: size_axis}.items():
        points = [
            Point(label, color, metrics[cost.name] / unit, metrics[accuracy], metrics.get("margin") or 0)
            for label, color, metrics in everyone
            if metrics.get(cost.name) and metrics.get(accuracy) is not None
        ]
        if any(point.color != "float" for point in points):
            of_float = reference[cost.name] / unit if reference[cost.name] else None, reference[accuracy]
            chart = scatter(
                points, title, name, of_float if is_alone else (None, None), math.inf if main.unit == "dB" else 100
            )
            panels.append(panel(f"{name} against {cost.title.lower()}", note, chart))
    return panels


def _shifted_to_reference(target: Target, accuracy: str, reference: dict[str, Any]) -> dict[str, Any]:
    """Each target is drawn at its distance from float, which it may have met on other samples."""
    metrics = dict(target.metrics)
    if f"float_{accuracy}" in metrics and reference[accuracy] is not None:
        metrics[accuracy] = round(metrics[accuracy] - metrics[f"float_{accuracy}"] + reference[accuracy], 2)
    return metrics


def devices(model: Model) -> Content:
    rows = [_row(model, target, device) for target in model.targets for device in target.verdict.devices.values()]
    header = ("Artifact", "Device", "Latency", "Float", "Frame rate", "Peak memory", "Score", "Check")
    return panel("On devices", NOTE, table(header, rows, "devices"), wide=True)


def _row(model: Model, target: Target, device: Device) -> list[Content]:
    found = device.metrics

    def time(key: str) -> str:
        return written(LATENCY, found.get(key))

    setting = f"{found.get('device')}; {found.get('runtime')}; threads: {found.get('threads')}"
    speed = f"{found['speedup']:.2f}\N{MULTIPLICATION SIGN} speed of float" if "speedup" in found else ""
    other_runtime = found.get("float_runtime") if found.get("float_runtime") != found.get("runtime") else None
    return [
        target.name,
        _with_note(tag("b", device.label), setting),
        _with_note(time("latency_ms"), f"80% of runs: {time('latency_p10_ms')} to {time('latency_p90_ms')}"),
        _with_note(time("float_latency_ms"), f"{speed} in {other_runtime}" if other_runtime else speed),
        _with_note(
            written(FRAME_RATE, found.get("fps")), f"{time('frame_ms')} from frame to results" if "fps" in found else ""
        ),
        written(PEAK_MEMORY, found.get(PEAK_MEMORY.name)),
        _score(model, target, device),
        _status(device),
    ]


def _score(model: Model, target: Target, device: Device) -> Html:
    main = headline(model.metrics.values(), device.metrics)
    if main is None:
        return tag("span.absent", "not scored")
    beside = (
        "stale" if device.stale or device.scores_stale else f"{written(main, target.metrics.get(main.name))} as built"
    )
    return _with_note(written(main, device.metrics[main.name]), f"{main.title}; {beside}")


def _status(device: Device) -> Html:
    if device.stale:
        return tag("span.pill.fail", "stale")
    return tag("span.pill.pass", "pass") if device.metrics.get("check_passed") else tag("span.pill.fail", "fail")


def _with_note(figure: str, note: str) -> Html:
    return join(figure, tag("small", note) if note else None)
