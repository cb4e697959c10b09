"""The one verdict on a target, which `check`, `export`, `measure`, the report and the table after a build all show.

With no option, a target fails when a gate fails or cannot be judged, when its scores are out of date, when it has
collapsed or a doubt voids its score, when it has clearly lost accuracy from float or from the base and no gate says
how much is acceptable, and when its model has an `unconfirmed` guess.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, suggest
from stages.lib.declare.metrics import Metric, accuracies, headline
from stages.lib.declare.notices import Notice, has_fallen, is_clear, sampling_margin, score_notices, speed_notices
from stages.lib.step.files import read_json
from stages.verdict.settings import TargetEntry, VerdictSettings, on_devices

Metrics = dict[str, Any]
FOLDER = Path("metrics/devices")
# Two timings of one model can differ by this much.
CLEARLY_SLOWER = 0.9


@dataclass(frozen=True)
class Base:
    revision: str = "the base"
    metrics: Metrics = field(default_factory=dict)
    sibling: Metrics = field(default_factory=dict)
    """For a target that is new, or has a new name: the metrics that another target of its model had."""
    same_images: bool | None = None
    """None where its record is too old to tell."""
    model_changed: bool = False
    """Whether the float model has other weights, or is fed or decoded in another way."""
    changed: list[str] = field(default_factory=list)
    devices: dict[str, Metrics] = field(default_factory=dict)
    """By label: what was then measured of the artifact as it then was."""
    unreachable: str = ""
    """Why the base cannot be read here, and what to do."""

    def obstacle(self, metric: Metric, now: Metrics) -> str:
        """Why the two figures cannot be compared."""
        if metric.is_cost:
            if any(now.get(key) != self.metrics.get(key) for key in ("device", "threads")):
                return "measured on another device, or with other threads"
            timed = metric.unit != "bytes" and now.get("cpu") != self.metrics.get("cpu")
            return "timed on another CPU" if timed else ""
        return {True: "", False: "scored on other images", None: "perhaps scored on other images"}[self.same_images]


def base_notices(
    target: str, now: Metrics, declared: Sequence[Metric], base: Base, accepted: Container[str]
) -> Iterator[Notice]:
    """`accepted` names the metrics for which a gate says how far they may fall."""
    if base.unreachable:
        yield Notice(target, "no_base", f"it cannot be compared with its base: {base.unreachable}", fails=True)
    then, main = base.metrics or base.sibling, headline(declared, now)
    if not then or main is None or main.name in accepted:
        return
    prefix = "" if base.metrics else "float_"
    shared = accuracies(declared, [each.name for each in declared if all(prefix + each.name in x for x in (then, now))])
    # Every score against labels counts, since keypoints or masks can be as good as before while their boxes are not.
    compared = [each for each in shared if (each is shared[0] or each.needs_labels) and each.name not in accepted]
    falls = ((each, _fall(each, prefix, then, now, base, is_main=each is shared[0])) for each in compared)
    is_another = base.model_changed or (
        "settings" in base.changed and now.get("artifact_id") != then.get("artifact_id")
    )
    if fallen := next(((each, fall) for each, fall in falls if fall), None):
        remedy = f"If that is acceptable, say how much is with a gate on {fallen[0].name}: `min` or `max_regression`."
        yield Notice(target, "regression", f"{fallen[1]} {remedy}", fails=True)
    elif is_another and now.get("labelled", 0) < then.get("labelled", 0):
        message = (
            f"it has changed since {base.revision}, and only {now.get('labelled', 0)} labelled samples "
            f"are left of {then['labelled']}, which could hide a regression. Commit the change to the holdout by "
            f"itself first, or set a `min` gate on {main.name}."
        )
        yield Notice(target, "incomparable", message, fails=True)
    elif base.model_changed and not (main.needs_labels and base.same_images):
        why = "the holdout may have changed too" if main.needs_labels else "it has no labels"
        message = f"its float model has changed since {base.revision}, and {why}, so its scores do not show whether "
        yield Notice(target, "uncompared", message + "the new one is as good.")


def _fall(metric: Metric, prefix: str, then: Metrics, now: Metrics, base: Base, is_main: bool) -> str | None:
    key = prefix + metric.name

    def margin(side: Metrics) -> float:
        """On the same images only the artifacts' own noise counts. On others, so does the choice of images."""
        count = side.get("labelled" if metric.needs_labels else "samples")
        drawn = 0 if (base.same_images and is_main) or metric.unit or not count else sampling_margin(side[key], count)
        return max(side.get("margin") or 0, drawn)

    if not isinstance(then[key], int | float):
        return None
    if not has_fallen(metric, now[key], then[key], math.hypot(margin(then), margin(now))):
        return None
    message = f"{key} is clearly worse than at {base.revision}: {now[key]:g}, against {then[key]:g}"
    if base.same_images is False:
        return f"{message}, which was scored on other images or labels."
    return f"{message}."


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

    @property
    def failure(self) -> str:
        found = ", ".join(filter(None, ["" if self.value is None else f"{self.value:.12g}", self.note]))
        return f"it fails the gate `{self.bound}: {self.limit:.12g}` on {self.metric}: {found.rstrip('.')}."


def float_value(metrics: Metrics, metric: Metric) -> float | None:
    return metrics.get(f"float_{metric.name}", metric.of_float)


def judge_gates(
    settings: VerdictSettings, target: str, metrics: Metrics, devices: Mapping[str, Device], base: Base
) -> list[Outcome]:
    def outcome(key: str, bound: str, limit: float) -> Outcome:
        label, _, name = key.rpartition(".")
        metric = replace(gated_metric(settings.metrics_of(target).values(), key), name=name)
        if label:
            return replace(_on_device(target, metric, bound, limit, label, devices, base), metric=key)
        return judge(target, metric, bound, limit, metrics, base)

    return [
        outcome(key, bound, limit)
        for key, gate in settings.gates.get(target, {}).items()
        for bound, limit in gate.to_json().items()
        if limit is not None
    ]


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
    return judge(target, metric, bound, limit, device.metrics, replace(base, metrics=base.devices.get(label, {})))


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
        return replace(outcome, baseline=None, note="cannot be judged, since the base cannot be read")
    if not isinstance(base.metrics.get(name), int | float):
        return replace(outcome, passed=None, baseline=None, note=f"{base.revision} has no such figure")
    outcome = replace(outcome, baseline=base.metrics[name])
    if obstacle := base.obstacle(metric, metrics):
        return replace(outcome, note=f"cannot be judged, since at {base.revision} it was {obstacle}")
    return _within(outcome, metric, base.revision)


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


def _fine_limits(target: str, gates: list[Outcome], main: Metric | None, margin: float | None) -> Iterator[Notice]:
    for gate in gates:
        if main and gate.metric == main.name and gate.bound not in ("min", "max") and gate.limit < (margin or 0):
            message = (
                f"the gate `{gate.bound}: {gate.limit:g}` on {main.name} is finer than the holdout can resolve, which "
                f"is \N{PLUS-MINUS SIGN}{margin:g}, so chance may decide it. Score more images, or widen the gate."
            )
            yield Notice(target, "imprecise", message)
