"""Whether a metric meets a gate."""

from dataclasses import dataclass, field, replace
from typing import Any

from stages.lib.core.errors import suggest
from stages.lib.core.metrics import Metric
from stages.report.settings import ReportSettings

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

    def caveat(self, metric: Metric, now: Metrics) -> str:
        """Why the two figures may differ though the artifact is no worse."""
        if metric.is_cost:
            timed = metric.unit != "bytes" and now.get("cpu") != self.metrics.get("cpu")
            return "timed on another CPU" if timed else ""
        return {True: "", False: "scored on other images", None: "perhaps scored on other images"}[self.same_images]


def float_value(metrics: Metrics, metric: Metric) -> float | None:
    return metrics.get(f"float_{metric.name}", metric.of_float)


def verdicts(settings: ReportSettings, target: str, metrics: Metrics, base: Base | None = None) -> list[Verdict]:
    declared = {name: metric for metric in settings.metrics_of(target).values() for name in metric.names}
    return [
        judge(target, replace(declared[name], name=name), bound, limit, metrics, base)
        for name, gate in settings.gates.get(target, {}).items()
        for bound, limit in gate.to_json().items()
        if limit is not None
    ]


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
