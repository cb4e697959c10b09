"""Whether a metric meets a gate."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from stages.lib.declare.errors import suggest
from stages.lib.declare.metrics import Metric
from stages.verdict.base import Base, Metrics
from stages.verdict.devices import Device
from stages.verdict.settings import VerdictSettings, on_devices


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
