"""Whether a metric meets a gate."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from stages.lib.core.errors import suggest
from stages.lib.core.metrics import Metric
from stages.report.devices import Device, read_devices
from stages.report.settings import ReportSettings, on_devices

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    target: str
    metric: str
    bound: str
    limit: float
    passed: bool | None
    """None: not judged, for want of an earlier figure."""
    value: float | None = None
    baseline: float | None = None
    """The float model's value or, for `max_regression`, the earlier one."""
    note: str = ""


@dataclass(frozen=True)
class Base:
    """A target as it was at the revision that is compared with."""

    revision: str
    metrics: Metrics = field(default_factory=dict)
    same_images: bool | None = None
    """None where its record is too old to tell."""
    devices: dict[str, Metrics] = field(default_factory=dict)
    """By label: what was then measured of the artifact as it then was."""

    def caveat(self, metric: Metric, now: Metrics) -> str:
        """Why the two figures may differ though the artifact is no worse."""
        if metric.is_cost:
            if any(now.get(key) != self.metrics.get(key) for key in ("device", "threads")):
                return "measured on another device, or with other threads"
            timed = metric.unit != "bytes" and now.get("cpu") != self.metrics.get("cpu")
            return "timed on another CPU" if timed else ""
        return {True: "", False: "scored on other images", None: "perhaps scored on other images"}[self.same_images]


def float_value(metrics: Metrics, metric: Metric) -> float | None:
    return metrics.get(f"float_{metric.name}", metric.of_float)


def verdicts(settings: ReportSettings, target: str, metrics: Metrics, base: Base | None = None) -> list[Verdict]:
    devices = read_devices(target, metrics)

    def verdict(key: str, bound: str, limit: float) -> Verdict:
        label, _, name = key.rpartition(".")
        metric = replace(gated_metric(settings.metrics_of(target).values(), key), name=name)
        if label:
            return replace(_on_device(target, metric, bound, limit, label, devices, base), metric=key)
        return judge(target, metric, bound, limit, metrics, base)

    return [
        verdict(key, bound, limit)
        for key, gate in settings.gates.get(target, {}).items()
        for bound, limit in gate.to_json().items()
        if limit is not None
    ]


def gated_metric(declared: Iterable[Metric], key: str) -> Metric:
    """The metric that a gate's key names, also as float_METRIC or LABEL.METRIC."""
    label, _, name = key.rpartition(".")
    return next(metric for metric in (on_devices(declared) if label else declared) if name in metric.names)


def _on_device(
    target: str, metric: Metric, bound: str, limit: float, label: str, devices: dict[str, Device], base: Base | None
) -> Verdict:
    failed = Verdict(target, metric.name, bound, limit, False)
    if (device := devices.get(label)) is None or metric.name not in device.metrics:
        command = f"edgekiln measure {target} --device {label}" + ("" if metric.is_cost else " --holdout")
        return replace(failed, note=f"not measured: run `{command}`." + ("" if device else suggest(label, devices)))
    if doubt := device.doubt(metric):
        return replace(failed, note=doubt)
    return judge(
        target, metric, bound, limit, device.metrics, base and replace(base, metrics=base.devices.get(label, {}))
    )


def judge(target: str, metric: Metric, bound: str, limit: float, metrics: Metrics, base: Base | None = None) -> Verdict:
    name = metric.name
    value, reference = metrics.get(name), float_value(metrics, metric)
    verdict = Verdict(target, name, bound, limit, False)
    if not isinstance(value, int | float) or (bound == "max_drop" and reference is None):
        note = f"not measured.{suggest(name, metrics.keys() - {name})}" if metrics else "not built: run `dvc repro`"
        return replace(verdict, note=note)
    verdict = replace(verdict, value=value, baseline=reference)
    if bound in ("min", "max"):
        return replace(verdict, passed=value >= limit if bound == "min" else value <= limit)
    if bound == "max_drop":
        return _within(verdict, metric, "float")
    if base is None or not isinstance(base.metrics.get(name), int | float):
        reason = f"{base.revision} has no such figure" if base else "it needs `edgekiln check --against REV`"
        return replace(verdict, passed=None, baseline=None, note=reason)
    verdict = _within(replace(verdict, baseline=base.metrics[name]), metric, base.revision)
    return replace(verdict, note=", ".join(filter(None, [verdict.note, base.caveat(metric, metrics)])))


def _within(verdict: Verdict, metric: Metric, other: str) -> Verdict:
    assert verdict.value is not None and verdict.baseline is not None
    drop = metric.worse_by(verdict.value, verdict.baseline)
    note = f"{drop:g} worse than {other}" if drop > 0 else f"no worse than {other}"
    return replace(verdict, passed=drop <= verdict.limit, note=note)
