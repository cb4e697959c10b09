"""The gates, and what the targets and the tasks declare, as the verdict and the report get them."""

from collections.abc import Iterable
from typing import Any

from stages.lib.declare.metrics import TIMINGS, Metric
from stages.lib.declare.settings import KeyProblem, Section

PEAK_MEMORY = Metric(name="peak_memory_bytes", title="Peak memory", unit="bytes", is_cost=True, lower_is_better=True)
LATENCY_P90 = Metric(name="latency_p90_ms", title="Slow runs' latency", unit="ms", is_cost=True, lower_is_better=True)
FRAME_TIME = Metric(name="frame_ms", title="Frame to results", unit="ms", is_cost=True, lower_is_better=True)
FRAME_RATE = Metric(name="fps", title="Frame rate", unit="fps", digits=1, is_cost=True)


def on_devices(declared: Iterable[Metric]) -> list[Metric]:
    """The metrics that `edgekiln measure` can give a target that has these. A gate names one as LABEL.METRIC."""
    return [
        *(metric for metric in declared if not metric.is_cost),
        *TIMINGS,
        LATENCY_P90,
        FRAME_TIME,
        FRAME_RATE,
        PEAK_MEMORY,
    ]


class Gate(Section):
    min: float | None = None
    """The lowest value that passes."""
    max: float | None = None
    """The highest value that passes."""
    max_drop: float | None = None
    """How much worse than the float model's value the metric may be, in its own units."""
    max_regression: float | None = None
    """How much worse the metric may be than at the base revision, on the same images."""

    def validate(self) -> None:
        if not self.changed("min", "max", "max_drop", "max_regression"):
            raise ValueError("a gate needs `min`, `max`, `max_drop` or `max_regression`.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise KeyProblem("min", "this is above `max`, so nothing could pass.")


class ModelEntry(Section):
    task: dict[str, str]
    metrics: dict[str, Metric]
    """Those of all its targets."""
    unconfirmed: list[str]
    keys: list[str]
    """Those that it has in params.yaml, and those of its `preprocess` and `task` after a dot."""


class TargetEntry(Section):
    section: str
    model: str
    title: str
    details: list[str]
    advice: str
    smaller: list[str]
    quicker: list[str]
    float_twin: dict[str, Any]
    """The settings that also shape the float model which it is timed beside."""
    keys: list[str]
    """Those that it has in params.yaml."""
    reproducible: bool
    caveat: str
    caveat_when: dict[str, Any]
    metrics: list[str]
    metric_files: list[str]
    """The files that its stages write. Any other file of its name is left over from another kind of target."""


class VerdictSettings(Section):
    models: dict[str, ModelEntry]
    targets: dict[str, TargetEntry]
    gates: dict[str, dict[str, Gate]]

    def metrics_of(self, name: str) -> dict[str, Metric]:
        target = self.targets[name]
        return {metric: self.models[target.model].metrics[metric] for metric in target.metrics}
