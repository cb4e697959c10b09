"""Signs, in the float model's answers, that the labels number the classes or lie on the images in another way."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from stages.lib.declare.metrics import Doubt

EXIF = "exif"
FEWEST_TURNED = 3


class Confusions(Counter[tuple[int, int]]):
    """How often the float model gives each answer for each label."""

    def _usual_answers(self, least: int) -> dict[int, int]:
        totals: Counter[int] = Counter()
        for (label, _), count in self.items():
            totals[label] += count
        return {label: answer for (label, answer), count in self.items() if count >= max(least, 0.75 * totals[label])}

    def exchange(self, name: Callable[[int], str]) -> str | None:
        """A weak model takes one class for another. It does not also take that other one for a third, or the first."""
        taken_for = {label: answer for label, answer in self._usual_answers(4).items() if label != answer}
        for label, answer in taken_for.items():
            if answer in taken_for:
                first, second, third = map(name, (label, answer, taken_for[answer]))
                return (
                    f"The float model takes most of what is labelled {first!r} for {second!r}, and most of {second!r} "
                    f"for {third!r}, so its classes seem to be in another order than the labels'. "
                    "List the model's class names, in its order, in `task.classes`, or correct the labels."
                )
        return None

    def order(self, names: dict[int, str]) -> list[str] | None:
        """The names in the order that the answers suggest, if that is another. Those that show none keep theirs."""
        answers = self._usual_answers(2)
        places = set(answers.values())
        if len(places) < len(answers) or not places <= names.keys() or all(map(int.__eq__, answers, answers.values())):
            return None
        taken = {answer: names[label] for label, answer in answers.items()}
        others = (name for label, name in sorted(names.items()) if label not in answers)
        return [taken[index] if index in taken else next(others) for index in sorted(names)]


class Turns:
    """Some tools draw labels on the stored pixels, and others on the image as its EXIF orientation turns it."""

    def __init__(self) -> None:
        self._images = self._better_turned = self._better_as_given = 0

    def add(self, as_given: float, turned: float) -> None:
        """How well one image's labels fit the float model's answer, as they are and if they were made the other way."""
        self._images += 1
        self._better_turned += turned > 1.2 * as_given
        self._better_as_given += as_given > 1.2 * turned

    def doubt(self, exif: bool) -> Doubt | None:
        if self._better_turned < max(FEWEST_TURNED, 3 * self._better_as_given):
            return None
        made = "stored pixels" if exif else "upright images"
        return Doubt(
            EXIF,
            f"On {self._better_turned} of the {self._images} labelled images that have an EXIF orientation, the labels "
            f"fit the model only if they were drawn on the {made}. Set `preprocess.exif: {str(not exif).lower()}`.",
            voids=True,
        )


def other_turn(orientation: int, exif: bool) -> int:
    """The orientation that takes labels which were made the other way to the image that the model sees."""
    return orientation if exif else {6: 8, 8: 6}.get(orientation, orientation)


def turned_boxes(boxes: np.ndarray, orientation: int) -> np.ndarray:
    """Corners in fractions of the image, as `decode.turned` moves its pixels."""
    boxes = boxes[:, [1, 0, 3, 2]] if orientation > 4 else boxes.copy()
    for axis, orientations in enumerate(((2, 3, 6, 7), (3, 4, 7, 8))):
        if orientation in orientations:
            boxes[:, [axis, axis + 2]] = 1 - boxes[:, [axis + 2, axis]]
    return boxes
