"""The keys and the metrics of `task: {type: depth}`."""

from typing import Literal

from stages.lib.declare.metrics import AGREEMENT, Metric
from stages.lib.declare.settings import Positive
from stages.lib.declare.task import Task

ABS_REL = Metric(
    name="abs_rel",
    title="Relative error",
    needs_labels=True,
    lower_is_better=True,
    in_summary=True,
    meaning="The relative error is the mean distance from the label, in percent of the label.",
)
DELTA1 = Metric(name="delta1", title="Within 25%", needs_labels=True)


class DepthTask(Task):
    """The output is one map of distances, or of relative depth."""

    metrics = (ABS_REL, DELTA1, AGREEMENT)
    label_keys = ("label_units",)
    scoring_keys = ("scale",)

    scale: Literal["metric", "relative", "inverse"] | None = None
    """What the map holds: distances; distances up to a factor and an offset; or their inverses up to those, as in
    MiDaS. Absent: `metric`, unless the float model fits the labels far better in another way."""
    label_units: Positive | None = None
    """How many of the labels' units make one of the model's. Absent: 1,000 for PNG files, and 1 for .npy files."""


TASK = DepthTask
