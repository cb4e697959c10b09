"""The `gates` section."""

from pydantic import model_validator

from stages.lib.core.errors import suggest
from stages.lib.core.model import Model
from stages.lib.core.settings import KeyProblem, Section
from stages.report.gates import FLOAT_AGAINST_ITSELF

LABELLED = {"classification": ["top1", "top5"], "detection": ["map", "map50"]}
UNLABELLED = {"classification": ["agreement"], "detection": ["agreement"], "image": ["psnr_db", "ssim"]}
BY_SECTION = {"quantize": ["latency_ms", "float_latency_ms", "speedup"]}


class Gate(Section):
    min: float | None = None
    """The lowest value that passes."""
    max: float | None = None
    """The highest value that passes."""
    max_drop: float | None = None
    """How much worse than the float model's value the metric may be, in its own units."""

    @model_validator(mode="after")
    def _has_a_bound(self) -> "Gate":
        if not self.changed("min", "max", "max_drop"):
            raise ValueError("a gate needs `min`, `max` or `max_drop`.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise KeyProblem("min", "this is above `max`, so nothing could pass.")
        return self


def metrics_of(section: str, model: Model) -> list[str]:
    """The numbers that a target of this section and model gets in metrics/."""
    names = ["size_bytes", "sqnr_db", "cosine", "max_abs_diff"]
    if section != "cut":
        labelled = LABELLED.get(model.task.type, []) if model.labels else []
        names += [*UNLABELLED.get(model.task.type, []), *labelled, *(f"float_{name}" for name in labelled)]
    return names + BY_SECTION.get(section, [])


def check_gates(gates: dict[str, Gate], section: str, model: Model) -> None:
    """Raises KeyProblem(metric, ...) for a gate on a metric that a target of this section and model never has."""
    known = metrics_of(section, model)
    for metric, gate in gates.items():
        if metric not in known:
            needs_labels = section != "cut" and metric in LABELLED.get(model.task.type, [])
            hint = " It needs the model's `labels`; `agreement` does not." if needs_labels else suggest(metric, known)
            raise KeyProblem(metric, f"this target has no metric {metric!r}.{hint} It has {', '.join(known)}.")
        if gate.max_drop is not None and f"float_{metric}" not in known and metric not in FLOAT_AGAINST_ITSELF:
            raise KeyProblem((metric, "max_drop"), f"there is no float {metric} to drop from. Use `min` or `max`.")
