"""A model's artifacts side by side: the table, the gates and the charts."""

import math
import statistics
from typing import Any

from stages.report.charts import Point, scatter
from stages.report.figures import MEANINGS, NAMES, signed, written
from stages.report.gates import Verdict, baseline
from stages.report.markup import Content, Html, join, panel, table, tag
from stages.report.results import Model, Target

ACCURACY = ("top1", "map", "psnr_db", "agreement", "sqnr_db")
BOUNDS = {"min": "at least {}", "max": "at most {}", "max_drop": "within {} of float"}


def float_metrics(model: Model) -> dict[str, Any]:
    found = {metric: baseline(model.fullest.metrics, metric) for metric in NAMES}
    timings = [target.metrics["float_latency_ms"] for target in model.targets if "float_latency_ms" in target.metrics]
    return found | {
        "size_bytes": model.source.get("size_bytes"),
        "latency_ms": statistics.median(timings) if timings else None,
    }


def comparison(model: Model) -> Html:
    columns = [
        metric for metric in NAMES if model.has(metric) and (metric != "cosine" or model.task["type"] == "tensors")
    ]
    reference = float_metrics(model)
    figures = (_figure(key, reference[key]) for key in columns)
    rows: list[list[Content]] = [[_name("float", "float", "the source model"), *figures, None]]
    for target in model.targets:
        fewer = 0 < target.details.get("samples", 0) < model.fullest.details.get("samples", 0)
        kind = target.kind + (f"; on {target.details['samples']} samples" if fewer else "")
        name = _name(tag("a", target.name, href=f"#target-{target.name}"), target.color, kind)
        rows.append([name, *(_cell(target, key, reference) for key in columns), status(target)])
    notes = [MEANINGS[key] for key in columns if key in MEANINGS]
    if cpus := sorted({target.metrics["cpu"] for target in model.targets if "cpu" in target.metrics}):
        notes.append(f"Latency is on one thread of {' and '.join(cpus)}; speed is against float, timed in turns.")
    if any(target.metrics.get("runtime") == "mil-interpreter" for target in model.targets):
        notes.append("Core ML was scored by edgekiln's interpreter, not on Apple's runtime.")
    if any(target.section == "hailo" for target in model.targets):
        notes.append("Hailo was scored in the SDK's emulator, not on a device.")
    header = ["Artifact", *(NAMES[key] for key in columns), "Gates"]
    return join(table(header, rows, "scores"), tag("p.note", " ".join(notes)))


def _name(name: str, color: str, kind: str) -> Html:
    return join(tag(f"span.dot.{color}"), tag("b", name), tag("small", kind))


def _cell(target: Target, metric: str, reference: dict[str, Any]) -> Html:
    value, beside = target.metrics.get(metric), None
    if value is not None and metric == "size_bytes" and reference[metric]:
        beside = f"{value / reference[metric]:.0%} of float"
    elif value is not None and metric == "latency_ms":
        beside = f"{target.metrics['speedup']:.2f}\N{MULTIPLICATION SIGN} speed"
    elif value is not None and f"float_{metric}" in target.metrics:
        beside = signed(value - target.metrics[f"float_{metric}"])
    failed = any(verdict.metric == metric and not verdict.passed for verdict in target.verdicts)
    return join(_figure(metric, value, failed), tag("small", beside) if beside else None)


def _figure(metric: str, value: float | None, failed: bool = False) -> Html:
    return tag("span.missed" if failed else "span.absent" if value is None else "span", written(metric, value))


def status(target: Target) -> Html:
    pills = [tag("span.pill.fail", "collapsed")] if "collapsed" in target.metrics else []
    if failed := sum(not verdict.passed for verdict in target.verdicts):
        pills.append(tag("span.pill.fail", f"{failed} of {len(target.verdicts)} failed"))
    elif target.verdicts:
        pills.append(tag("span.pill.pass", "passed"))
    return join(pills or tag("span.pill", "no gates"))


def gates(model: Model) -> Content:
    rows = [_gate_row(verdict) for target in model.targets for verdict in target.verdicts]
    header = ("Verdict", "Artifact", "Gate", "Measured")
    return panel("Gates", "", table(header, rows, "gates"), wide=True) if rows else None


def _gate_row(verdict: Verdict) -> list[Content]:
    gate = BOUNDS[verdict.bound].format(written(verdict.metric, verdict.limit))
    return [
        tag("span.pill.pass", "pass") if verdict.passed else tag("span.pill.fail", "fail"),
        verdict.target,
        f"{NAMES.get(verdict.metric, verdict.metric)} {gate}",
        (written(verdict.metric, verdict.value), tag("span.note", f" · {verdict.note}") if verdict.note else None),
    ]


def trade_offs(model: Model) -> list[Html]:
    accuracy = next((metric for metric in ACCURACY if model.has(metric)), None)
    if accuracy is None:
        return []
    reference, name = float_metrics(model), NAMES[accuracy] + (" (dB)" if accuracy.endswith("_db") else "")
    everyone = [
        ("float", "float", reference),
        *((t.name, t.color, _levelled(t, accuracy, reference)) for t in model.targets),
    ]
    in_megabytes = (reference["size_bytes"] or 0) >= 1e6
    size_axis = ("size (MB)", 1e6) if in_megabytes else ("size (kB)", 1e3)
    panels = []
    for cost, (title, unit) in {"latency_ms": ("latency (ms)", 1.0), "size_bytes": size_axis}.items():
        points = [
            Point(label, color, metrics[cost] / unit, metrics[accuracy])
            for label, color, metrics in everyone
            if metrics.get(cost) and metrics.get(accuracy) is not None
        ]
        if any(point.color != "float" for point in points):
            ceiling = math.inf if accuracy.endswith("_db") else 100
            float_cost = reference[cost] / unit if reference[cost] else None
            chart = scatter(points, title, name, (float_cost, reference[accuracy]), ceiling)
            panels.append(panel(f"{name} against {NAMES[cost].lower()}", "Up and to the left is better.", chart))
    return panels


def _levelled(target: Target, accuracy: str, reference: dict[str, Any]) -> dict[str, Any]:
    """Each target is drawn at its distance from float, which it may have met on fewer samples or a busier machine."""
    metrics = dict(target.metrics)
    if f"float_{accuracy}" in metrics and reference[accuracy] is not None:
        metrics[accuracy] = round(metrics[accuracy] - metrics[f"float_{accuracy}"] + reference[accuracy], 2)
    if metrics.get("speedup"):
        metrics["latency_ms"] = reference["latency_ms"] / metrics["speedup"]
    return metrics
