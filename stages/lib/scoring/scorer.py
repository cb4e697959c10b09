"""What each task provides. `measure` runs in many threads; `record` sees its results one by one, in order."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stages.lib.core.errors import UserError
from stages.lib.core.task import Task
from stages.lib.samples.samples import Sample
from stages.lib.scoring.outputs import Arrays

M = TypeVar("M")

# Fewer labelled images than this can all be wrong by bad luck.
ENOUGH_LABELLED = 20


@dataclass(frozen=True)
class Setup:
    task: Task
    interface: dict[str, Any]
    names: list[str]
    labels: dict[str, Any] | None
    function: Callable[..., Any] | None
    color: str = "rgb"
    picks_rows: bool = False

    def chosen(self, outputs: Arrays) -> Arrays:
        return {name: outputs[name] for name in self.names}

    def call(self, outputs: Arrays) -> Any:
        """Runs `task.function` on copies, which it is free to change."""
        assert self.function is not None
        return self.function({name: outputs[name].copy() for name in self.names})

    def class_name(self, index: int) -> str:
        return ((self.labels or {}).get("names") or {}).get(str(index), f"class {index}")

    def check_class(self, sample: Sample, index: int, classes: int) -> None:
        if index < classes or self.labels is None:
            return
        remedy = (
            "`task.category_ids`" if self.labels["format"] == "coco" else "`task.label_offset: -1` if they count from 1"
        )
        raise UserError(
            f"{self.labels['path']}: {sample.name} is labelled with class {index}, out of range for a model with "
            f"{classes} classes (0 to {classes - 1}). Check that the labels are this model's, or set {remedy}."
        )

    def class_count_doubt(self, classes: int | None) -> str | None:
        """Classes that are numbered by rank all shift if one is missing."""
        ranked = (self.labels or {}).get("ranked")
        if self.labels is None or not ranked or classes is None or ranked == classes:
            return None
        remedy = "Set `task.category_ids`" if self.labels["format"] == "coco" else "Name each folder by its class index"
        return (
            f"{self.labels['path']} has {ranked} classes and the model has {classes}, "
            f"so numbering them in sorted order may be wrong. {remedy}."
        )


class Scorer(ABC, Generic[M]):
    """Each stages/tasks/NAME/scorer.py has a subclass, under the name `SCORER`."""

    watches_channels = False
    """Whether to call out channels that have gone constant, for want of a better sign of a collapse."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> M: ...

    @abstractmethod
    def record(self, measured: M) -> None: ...

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...

    def measure_decoded(self, sample: Sample, reference: Arrays, results: Arrays) -> M:
        """For an artifact that decodes its outputs itself: see `Decoded`."""
        raise UserError(f"This artifact decodes its own outputs, which the task `{self.setup.task.type}` cannot score.")

    def aligned(self, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
        """The outputs in a form that can be compared element by element."""
        return reference, candidate

    def loss(self, measured: M) -> float:
        """How much worse this sample got. Ties are settled by the error of the raw outputs."""
        return 0.0

    def example(self, sample: Sample, measured: M) -> dict[str, Any]:
        """What the report shows of a sample that got worse."""
        return {}

    def classes(self) -> list[dict[str, Any]]:
        """Average precision by class."""
        return []

    def collapse(self) -> str | None:
        """How the artifact has stopped doing its job, if it has."""
        return None

    def doubts(self) -> list[str]:
        """Signs that the settings or the labels do not fit the model."""
        return []

    def float_failure(self) -> str | None:
        """The float model's score, if it is too low to be anything but a mistake."""
        return None
