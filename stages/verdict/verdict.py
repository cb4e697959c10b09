"""The one verdict on a target, which `check`, `export`, `measure`, the report and the table after a build all show.

With no option, a target fails when a gate fails or cannot be judged, when its scores are out of date, when it has
collapsed or a doubt voids its score, when it has clearly lost accuracy from float or from the base and no gate says
how much is acceptable, and when its model has an `unconfirmed` guess.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, suggest
from stages.lib.declare.metrics import SIZE, SPEEDUP, Metric, headline
from stages.lib.declare.notices import Notice, is_clear, score_notices, speed_notices
from stages.lib.step.files import read_json
from stages.verdict.base import Base, Metrics, base_notices
from stages.verdict.settings import TargetEntry, VerdictSettings, on_devices

FOLDER = Path("metrics/devices")
# Two timings of one model can differ by this much.
CLEARLY_SLOWER = 0.9
UNJUDGED = "cannot be judged"


@dataclass(frozen=True)
class Device:
    label: str
    metrics: dict[str, Any]
    stale: bool
    """It was measured on another artifact."""
    scores_stale: bool
    """Its scores are of another holdout, or of other settings. Its timings may still hold."""

    def doubt(self, metric: Metric) -> str:
        """Why no gate on this metric may pass."""
        if self.stale or (self.scores_stale and not metric.is_cost):
            return f"stale: measure it on {self.label} again"
        return "" if self.metrics.get("check_passed") else f"{self.label} did not give the known outputs"


def read_devices(target: str, built: dict[str, Any]) -> dict[str, Device]:
    """By label. `built` is the target's own metrics."""
    devices = {}
    for path in sorted(FOLDER.glob(f"*/{target}.json")):
        record = _read_object(path, "Measure again, or delete it.")
        stale = record.get("artifact_id") != built.get("artifact_id", "")
        scores_stale = "scoring_id" in record and record["scoring_id"] != built.get("scoring_id")
        devices[path.parent.name] = Device(path.parent.name, record, stale, scores_stale)
    return devices


def device_notices(target: str, device: Device, built: dict[str, Any], declared: Iterable[Metric]) -> Iterator[Notice]:
    label, found = device.label, device.metrics
    again = f"{_how_to_measure(target, device)}, or delete {FOLDER / label / target}.json."
    if device.stale:
        message = f"its figures from {label} are stale, since the artifact has changed. {again}"
        yield Notice(target, "device_stale", message)
        return
    if not found.get("check_passed"):
        message = f"on {label}, the known input did not give the known outputs, so its scores may not hold there."
        yield Notice(target, "device_differs", message)
    if found.get("speedup", 1) < CLEARLY_SLOWER:
        yield Notice(target, "device_slow", f"slower than float on {label} ({found['speedup']:g}x).")
    if device.scores_stale:
        message = f"its scores from {label} are stale, since the holdout or its settings have changed. {again}"
        yield Notice(target, "device_stale", message)
    elif "collapsed" in found:
        yield Notice(target, "device_differs", f"collapsed on {label}: {found['collapsed']}.")
    elif (main := headline(declared, found.keys() & built.keys())) is not None:
        there, here = found[main.name], built[main.name]
        if is_clear(main.worse_by(there, here), here, found.get("margin") or 0):
            message = f"{main.name} is clearly worse on {label}: {there:g}, against {here:g} in the build."
            yield Notice(target, "device_differs", message)


def _how_to_measure(target: str, device: Device) -> str:
    """As it was measured before. A record holds no host name, and one from before 0.3 does not say how it was made."""
    found, via = device.metrics, device.metrics.get("via")
    command, hardware = f"edgekiln measure {target} --device {device.label}", found.get("device", device.label)
    threads = f" --threads {found['threads']}" if found.get("threads", 1) != 1 else ""
    options = threads + (" --holdout" if "scoring_id" in found else "")
    if via == "file":
        return (
            f"Run `edgekiln export {target} DIR --with-float --force`, then `run.py --time{threads} --output FILE` on "
            f"the {hardware}, then `{command} --from FILE`"
        )
    if via == "local":
        return f"Run `{command}{options}` again on the {hardware}"
    elsewhere = "" if via == "ssh" else " (or run it there with no --ssh)"
    return f"Run `{command} --ssh HOST{options}` again, where HOST is the {hardware}{elsewhere}"


@dataclass(frozen=True)
class Outcome:
    target: str
    metric: str
    bound: str
    limit: float
    passed: bool | None
    """None: the base has no such figure yet. A gate that cannot be judged for any other reason fails."""
    value: float | None = None
    baseline: float | None = None
    """The float model's value or, for `max_regression`, the earlier one."""
    note: str = ""
    margin: float | None = None
    """Of the paired comparison with the base."""
    advice: str = ""
    """What to try, for a size or a time that is beyond its limit."""

    @property
    def failure(self) -> str:
        found = ", ".join(filter(None, ["" if self.value is None else f"{self.value:.12g}", self.note]))
        gate = f"`{self.bound}: {self.limit:.12g}` on {self.metric}"
        return f"it fails the gate {gate}: {found.rstrip('.')}. {self.advice}".rstrip()


def float_value(metrics: Metrics, metric: Metric) -> float | None:
    return metrics.get(f"float_{metric.name}", metric.of_float)


def judge_gates(
    settings: VerdictSettings, target: str, metrics: Metrics, devices: Mapping[str, Device], base: Base
) -> list[Outcome]:
    def outcome(key: str, bound: str, limit: float) -> Outcome:
        label, _, name = key.rpartition(".")
        metric = replace(gated_metric(settings.metrics_of(target).values(), key), name=name)
        if label:
            found = replace(_on_device(target, metric, bound, limit, label, devices, base), metric=key)
        else:
            found = judge(target, metric, bound, limit, metrics, base)
        is_missed = found.passed is False and found.value is not None and not found.note.startswith(UNJUDGED)
        return (
            replace(found, advice=_cost_advice(target, settings.targets[target], metric, metrics))
            if is_missed
            else found
        )

    return [
        outcome(key, bound, limit)
        for key, gate in settings.gates.get(target, {}).items()
        for bound, limit in gate.to_json().items()
        if limit is not None
    ]


def _cost_advice(target: str, entry: TargetEntry, metric: Metric, metrics: Metrics) -> str:
    is_time = metric.unit in ("ms", "fps") or metric.name == SPEEDUP.name
    if metric.name.startswith("float_") or not (is_time or metric.unit == "bytes"):
        return ""
    # Weights are as large at any size of the input, and a speedup is over float at the same size.
    keys = entry.smaller if metric.name == SIZE.name else entry.quicker
    keys = keys if metric.name in (SIZE.name, SPEEDUP.name) else [*keys, "preprocess.size=A,B"]
    slowest = f"Its time goes to {metrics['slowest_ops']}. " if is_time and "slowest_ops" in metrics else ""
    sweeps = " or ".join(f"`edgekiln sweep {target} {key}`" for key in keys)
    sizes = " with smaller sizes" * any(key.startswith("preprocess") for key in keys)
    return slowest + (
        f"Try {sweeps}{sizes}, or else a smaller model."
        if keys
        else "No setting lowers that much, so try a smaller model."
    )


def gated_metric(declared: Iterable[Metric], key: str) -> Metric:
    """The metric that a gate's key names, also as float_METRIC or LABEL.METRIC."""
    label, _, name = key.rpartition(".")
    return next(metric for metric in (on_devices(declared) if label else declared) if name in metric.names)


def _on_device(
    target: str, metric: Metric, bound: str, limit: float, label: str, devices: Mapping[str, Device], base: Base
) -> Outcome:
    failed = Outcome(target, metric.name, bound, limit, False)
    if (device := devices.get(label)) is None or metric.name not in device.metrics:
        command = f"edgekiln measure {target} --device {label}" + ("" if metric.is_cost else " --holdout")
        return replace(failed, note=f"not measured: run `{command}`." + ("" if device else suggest(label, devices)))
    if doubt := device.doubt(metric):
        return replace(failed, note=doubt)
    return judge(target, metric, bound, limit, device.metrics, base.on_device(label))


def judge(target: str, metric: Metric, bound: str, limit: float, metrics: Metrics, base: Base) -> Outcome:
    name = metric.name
    value, reference = metrics.get(name), float_value(metrics, metric)
    outcome = Outcome(target, name, bound, limit, False)
    if not isinstance(value, int | float) or (bound == "max_drop" and reference is None):
        note = f"not measured.{suggest(name, metrics.keys() - {name})}" if metrics else "not built: run `dvc repro`"
        return replace(outcome, note=note)
    outcome = replace(outcome, value=value, baseline=reference)
    if bound in ("min", "max"):
        return replace(outcome, passed=value >= limit if bound == "min" else value <= limit)
    if bound == "max_drop":
        return _within(outcome, metric, "float")
    if base.unreachable:
        return replace(outcome, baseline=None, note=f"{UNJUDGED}, since the base cannot be read")
    if not isinstance(base.metrics.get(name), int | float):
        return replace(outcome, passed=None, baseline=None, note=f"{base.revision} has no such figure")
    outcome = replace(outcome, baseline=base.metrics[name])
    if obstacle := base.obstacle(metric, metrics):
        return replace(outcome, note=f"{UNJUDGED}, since {obstacle}")
    if (pair := base.pair(metric, name)) is None:
        return _within(outcome, metric, base.revision)
    if base.same_images:
        return _within(replace(outcome, margin=pair.margin), metric, base.revision)
    shared = replace(outcome, value=pair.now, baseline=pair.then, margin=pair.margin)
    return _within(shared, metric, f"{base.revision} on the {pair.shared} samples that they share")


def _within(outcome: Outcome, metric: Metric, other: str) -> Outcome:
    assert outcome.value is not None and outcome.baseline is not None
    drop = metric.worse_by(outcome.value, outcome.baseline)
    note = f"{drop:g} worse than {other}" if drop > 0 else f"no worse than {other}"
    return replace(outcome, passed=drop <= outcome.limit, note=note)


@dataclass(frozen=True)
class Verdict:
    metrics: Metrics
    """Its scores and timings together; empty if it has not been built."""
    devices: dict[str, Device]
    gates: list[Outcome]
    notices: list[Notice]

    @property
    def failed_gates(self) -> list[Outcome]:
        return [gate for gate in self.gates if gate.passed is False]

    @property
    def findings(self) -> list[Notice]:
        """The notices, and one for each gate that failed."""
        return [*self.notices, *(Notice(gate.target, "gate", gate.failure, fails=True) for gate in self.failed_gates)]

    @property
    def passed(self) -> bool:
        return not any(each.fails for each in self.findings)

    def summary(self) -> dict[str, Any]:
        """As `check --json` and an export's manifest hold it."""
        reasons, notes = (
            [{"kind": each.kind, "message": each.message} for each in self.findings if each.fails == wanted]
            for wanted in (True, False)
        )
        return {"passed": self.passed, "built": bool(self.metrics), "reasons": reasons, "notes": notes}


def verdict(settings: VerdictSettings, target: str, stale: str | None = None, base: Base | None = None) -> Verdict:
    """Only the host can tell why the scores are `stale`, and what the `base` was."""
    entry, base = settings.targets[target], base or Base()
    metrics, declared = read_metrics(entry), list(settings.metrics_of(target).values())
    devices = read_devices(target, metrics)
    gates = judge_gates(settings, target, metrics, devices, base)

    def limited(bound: str) -> set[str]:
        """The metrics for which a gate says how much loss of this kind is acceptable."""
        bounds = {metric.name: (bound, "max" if metric.lower_is_better else "min") for metric in declared}
        return {gate.metric for gate in gates if gate.passed is not None and gate.bound in bounds.get(gate.metric, ())}

    if not stale and not metrics and base.metrics:
        stale = f"it had scores at {base.revision}, and has none now. Run `dvc repro`."
    notices = [Notice(target, "stale", stale, fails=True)] if stale else []
    advice = entry.advice
    if guessed := settings.models[entry.model].unconfirmed:
        keys = "the model's " + " and ".join(f"`{key}`" for key in guessed)
        message = (
            f"{keys} may be wrong, as a guess that nobody has confirmed. "
            f"Check that in params.yaml, then delete `models.{entry.model}.unconfirmed`."
        )
        notices.append(Notice(target, "unconfirmed", message, fails=True))
        advice = f"First check {keys}, since a wrong guess there can cause this. If that is right: {advice}"
    if metrics:
        notices += score_notices(target, metrics, declared, advice, limited("max_drop"))
        notices += base_notices(target, metrics, declared, base, limited("max_regression"))
        notices += speed_notices(target, metrics) + stated_warnings(target, metrics)
        notices += [each for device in devices.values() for each in device_notices(target, device, metrics, declared)]
        notices += _fine_limits(target, gates, headline(declared, metrics), metrics.get("margin"))
    elif not stale:
        notices.append(Notice(target, "unbuilt", "not built yet. Run `dvc repro`."))
    return Verdict(metrics, devices, gates, notices)


def read_metrics(target: TargetEntry) -> Metrics:
    metrics: Metrics = {}
    for path in filter(Path.is_file, map(Path, target.metric_files)):
        metrics |= _read_object(path, "Run `dvc repro` to write it again.")
    return metrics


def _read_object(path: Path, remedy: str) -> Metrics:
    try:
        return {**read_json(path)}
    except (ValueError, TypeError):
        raise UserError(f"{path} is not a JSON object; is a merge unfinished? {remedy}") from None


def stated_warnings(target: str, metrics: Metrics) -> list[Notice]:
    """A target calls something out by writing a sentence into its metrics, under a key that ends in `_warning`."""
    return [Notice(target, key.removesuffix("_warning"), metrics[key]) for key in metrics if key.endswith("_warning")]


def _fine_limits(target: str, gates: list[Outcome], main: Metric | None, of_float: float | None) -> Iterator[Notice]:
    for gate in gates:
        margin = of_float if gate.margin is None else gate.margin
        if main and gate.metric == main.name and gate.bound not in ("min", "max") and gate.limit < (margin or 0):
            message = (
                f"the gate `{gate.bound}: {gate.limit:g}` on {main.name} is finer than the holdout can resolve, which "
                f"is \N{PLUS-MINUS SIGN}{margin:g}, so chance may decide it. Score more images, or widen the gate."
            )
            yield Notice(target, "imprecise", message)
