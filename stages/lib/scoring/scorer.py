"""What each task provides. `measure` runs in many threads; `record` sees its results one by one, in order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import ENOUGH_LABELLED, Doubt
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.by_sample import BySample
from stages.lib.scoring.decoding import Arrays, Decoding, T
from stages.lib.scoring.misfits import Confusions, Turns, other_turn
from stages.lib.scoring.pictures import input_picture
from stages.lib.step.files import ORIENTATION

M = TypeVar("M")

# A class that float finds in fewer images than this may be a near tie, which any noise tips.
ENOUGH_OF_A_CLASS = 8


@dataclass(frozen=True, kw_only=True)
class Setup(Decoding[T]):
    samples: Samples
    labels: dict[str, Any] | None
    picks_rows: bool = False

    def shown(self, sample: Sample) -> dict[str, Any]:
        """For the report: its name, and what the model was given if that is a picture."""
        name = next(iter(self.samples.images), None)
        picture = input_picture(sample.feeds[name], sample.pixels_by_input.get(name), self.color) if name else {}
        return {"name": sample.name, **picture}

    def truth(self, sample: Sample) -> Any:
        """The sample's labels, or None if it has none or they are not to be used."""
        return sample.entry.get(self.labels["key"]) if self.labels else None

    def other_turn(self, sample: Sample) -> int | None:
        """For a labelled image that is not stored upright: see `misfits.other_turn`."""
        orientation = sample.entry.get(ORIENTATION) if self.truth(sample) is not None else None
        return orientation and other_turn(orientation, self.samples.preprocess.exif)

    def check_class(self, sample: Sample, index: int, classes: int) -> None:
        if index < classes or self.labels is None:
            return
        raise UserError(
            f"{self.labels['path']}: {sample.name} is labelled with class {index}, out of range for a model with "
            f"{classes} classes (0 to {classes - 1}). Check that the labels are this model's. {self._remedy(classes)}"
        )

    def class_count_doubt(self, classes: int | None) -> Doubt | None:
        """Classes that are numbered by rank all shift if one is missing."""
        ranked = (self.labels or {}).get("ranked")
        if self.labels is None or not ranked or classes is None or ranked == classes:
            return None
        return Doubt(
            "class_count",
            f"{self.labels['path']} has {ranked} classes and the model has {classes}, "
            f"so numbering them in sorted order may be wrong. {self._remedy(classes)}",
        )

    def names_doubt(self, classes: int | None) -> Doubt | None:
        """One score more than there are names is seldom a class. A background that comes last may have a name."""
        names, spare = len(self.task.names), self.task.background_at == "last"
        if not names or classes is None or classes <= names <= classes + spare:
            return None
        is_shifted = classes == names + 1 and self.task.label_offset != 1
        return Doubt(
            "class_names",
            f"`task.classes` stands for {names} classes, and the model has scores for {classes}. Name each one, in "
            "the model's order." + f" {self.task.one_more}" * is_shifted,
            voids=is_shifted,
        )

    def left_out_doubt(self) -> Doubt | None:
        objects = (self.labels or {}).get("objects")
        if not objects or 2 * objects["scored"] >= objects["all"]:
            return None
        voids = objects["left_out"] > objects["scored"]
        remedy = " Correct the labels, or leave such images out of the holdout." * voids
        return Doubt("left_out", f"{objects['why']} So the scores leave out most of them.{remedy}", voids)

    def _remedy(self, classes: int) -> str:
        assert self.labels is not None
        if len(likely := self.labels.get("likely_ids") or ()) == classes:
            return f"One of its categories only heads the others: set `task.category_ids: {likely}`."
        if self.labels["format"] == "coco":
            return "Set `task.category_ids`."
        if self.labels["ranked"]:
            return "List the model's class names in `task.classes`, or set `task.label_offset`."
        return "Set `task.label_offset: -1` if they count from 1."


class Scorer(ABC, Generic[M]):
    """Each stages/tasks/NAME/scorer.py has a subclass, under the name `SCORER`."""

    watches_channels = False
    """Whether to call out channels that have gone constant, for want of a better sign of a collapse."""
    usual_causes = "Check `preprocess`, `task`, and that the labels number the classes as it does."
    """What to say of a float model that fails on the labels with no sign of why."""
    class_count: int | None = None
    """How many classes the model has. `record` sets it where the outputs show that."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.confusions, self.turns = setup, Confusions(), Turns()
        self.by_sample = BySample(setup.labels["key"] if setup.labels else None)
        """Takes each sample's part in a score, from `record` or from `finish`. Other scores compare only as a whole."""

    @abstractmethod
    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> M: ...

    @abstractmethod
    def record(self, measured: M) -> None: ...

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...

    def finish(self) -> None:
        """Notes in `by_sample` what is known only once all the samples have been recorded."""

    def float_score(self) -> float | None:
        """The float model's score against the labels, in the task's `score`."""
        return self.metrics().get(f"float_{self.setup.task.score.name}")

    def resampled_float(self) -> np.ndarray:
        """That score in each resampling of the images. Any two scorers draw the same ones, so that they pair up."""
        raise NotImplementedError

    def likely_settings(self) -> dict[str, Any]:
        """Keys of the task that the labels have settled."""
        return {}

    def blind_score(self) -> float:
        """What a model that gives every image the same answer could score in that metric."""
        return 0.0

    def margin(self) -> float | None:
        """The half-width of a 95% interval on the drop from float, in the first of the task's metrics that it gave."""
        return None

    def unscored(self) -> str | None:
        """Why the float model's results cannot serve as the truth. `metrics` then has no `agreement`."""
        return None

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
        """Each class's score as `ap`, beside `float_ap`."""
        return []

    def classes_note(self) -> str | None:
        """What those scores are, if not average precisions."""
        return None

    def confused(self) -> list[dict[str, Any]]:
        """The commonest wrong answers: the `truth`, the `answer`, their `count`, and that in float."""
        return []

    def collapse(self) -> str | None:
        """How the artifact has stopped doing its job, if it has."""
        return None

    def doubts(self) -> list[Doubt]:
        """Signs, other than `unscored`, that the settings or the labels do not fit the model."""
        setup, exchange = self.setup, self.confusions.exchange(self.setup.class_name)
        found = [
            setup.class_count_doubt(self.class_count),
            setup.names_doubt(self.class_count),
            setup.left_out_doubt(),
            Doubt("misfit", exchange, voids=True) if exchange else None,
            self.turns.doubt(setup.samples.preprocess.exif),
        ]
        return [each for each in found if each]

    def misfits(self) -> list[str]:
        """All those signs, in words."""
        return list(filter(None, [*(doubt.message for doubt in self.doubts()), self.unscored()]))

    def float_failure(self) -> str | None:
        """The float model's score, if it is too low to be anything but a mistake."""
        return None

    def failure_in(self, title: str, score: float | None, labelled: int) -> str | None:
        """`float_failure` for a mean AP or IoU. Where there are other signs of a misfit, a higher score is too low."""
        if score is not None and score < (5 if self.misfits() else 0.5 if labelled >= ENOUGH_LABELLED else 0):
            return f"{title} {score:.1f} on {labelled} labelled images"
        return None

    def missed_class(self, found_in: Mapping[int, int], is_missed: Callable[[int], bool]) -> str | None:
        """`collapse` in one class, which an average hides. `found_in` counts the images in which float finds each."""
        for index, images in found_in.items():
            if images >= ENOUGH_OF_A_CLASS and is_missed(index):
                return f"it misses {self.setup.class_name(index)!r}, which float finds in {images} images"
        return None

    def refuse_misfit(self, *other_signs: str) -> None:
        """Raises UserError where scores against the labels would mean nothing."""
        if self.setup.labels and (failure := self.float_failure()):
            path, causes = self.setup.labels["path"], " ".join([*self.misfits(), *other_signs]) or self.usual_causes
            raise UserError(f"{path} does not fit the float model, which scores {failure}. {causes}")
