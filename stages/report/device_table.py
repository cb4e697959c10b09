"""A model's artifacts as they ran on each device."""

from stages.lib.declare.metrics import LATENCY, headline
from stages.report.figures import written
from stages.report.markup import Content, Html, join, panel, table, tag
from stages.report.results import Model, Target
from stages.verdict.devices import Device
from stages.verdict.settings import PEAK_MEMORY

NOTE = (
    "Latency is the median by the wall clock, for head, body and tail, without preprocessing and decoding. "
    "Memory is that of the whole process, Python included."
)


def devices(model: Model) -> Content:
    rows = [_row(model, target, device) for target in model.targets for device in target.verdict.devices.values()]
    header = ("Artifact", "Device", "Latency", "Float", "Peak memory", "Score", "Check")
    return panel("On devices", NOTE, table(header, rows, "devices"), wide=True) if rows else None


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
