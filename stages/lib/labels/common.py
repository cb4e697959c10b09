"""What every reader of labels is given and what it gives, and how it reads a number and numbers a class."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from stages.lib.declare.errors import UserError, suggest
from stages.lib.declare.task import Task
from stages.lib.samples.ignored import Ignored, files_under
from stages.lib.step.files import read_lines

NAME_LIST = "classes.txt"
# Of a file that is not for the whole data set.
MAX_BYTES = 16 << 20

T = TypeVar("T", bound=Task, covariant=True)
Sample = dict[str, Any]
Wanted = Literal["boxes", "outlines", "keypoints"]


@dataclass(frozen=True)
class Source(Generic[T]):
    """A label file or a folder of them, and the samples to find labels for."""

    format: str
    path: Path
    task: T
    root: Path
    """The holdout's folder or list."""
    samples: list[Sample]
    ignored: Ignored

    def files(self, suffix: str) -> list[Path]:
        found = (file for file in files_under(self.path) if file.suffix.casefold() == suffix and file.is_file())
        return sorted(file for file in found if file not in self.ignored)

    def listed_names(self) -> list[str]:
        """The lines of the folder's classes.txt, if it has one."""
        files = (file for file in sorted(self.path.iterdir()) if file.name.casefold() == NAME_LIST and file.is_file())
        return next((read_lines(file, MAX_BYTES) for file in files if file not in self.ignored), [])


@dataclass
class Labels:
    by_sample: dict[int, Any]
    names: dict[int, str] = field(default_factory=dict)
    ranked: int | None = None
    """How many classes there are, where a class's index is only its place in sorted order."""
    likely_ids: list[int] | None = None
    """A value for `task.category_ids` to suggest, if the model turns out to have that many classes."""
    more: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Further keys for each sample."""
    masks: Iterable[tuple[int, bytes]] | None = None
    """What is too large for the plan, by sample. The scorer gets it back from `read_masks`."""
    parts: dict[int, list[dict[str, Any]]] | None = None
    """For a model that looks at one object at a time: the keys of the samples that take each image's place."""


def whole_number(text: str) -> int | None:
    """Spreadsheets and numpy write 3 as 3.0, 3,00 or 3.0e+00. '1,000' and '1.000' could be either of two numbers."""
    text = unicodedata.normalize("NFKC", text).strip()
    if re.fullmatch(r"[+-]?[0-9]{1,9}([.,](0{0,2}|0{4,}))?", text):
        return int(re.split(r"[.,]", text)[0])
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+?0?[0-8]", text) and float(text).is_integer():
        return int(float(text))
    return None


def class_index(number: int, task: Task, where: str) -> int:
    offset = task.label_offset
    if number + offset < 0:
        shifted = f" with `task.label_offset` {offset}" if offset else ""
        raise UserError(f"{where}: class {number}{shifted} is out of range. Classes count from 0.")
    return number + offset


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


class ClassNumbers:
    """By `task.classes`, or else by a list beside the labels, or else by the sorted order of all the names used."""

    def __init__(self, task: Task, listed: list[str], used: Iterable[str]) -> None:
        self._task, self._source = task, "`task.classes`" if task.classes else NAME_LIST
        self.ranked: int | None = None
        order = task.classes or listed
        if not order:
            # Where a name is spelt in several ways, the one that sorts first stands for all.
            spellings = {folded(name): name for name in sorted(set(used), reverse=True)}
            order = sorted(name for name in spellings.values() if name)
            order = [] if all(whole_number(name) is not None for name in order) else order
            self.ranked = len(order) + task.label_offset if order else None
        self.names = dict(enumerate(order, 0 if task.classes else task.label_offset))
        self._exact = {name: index for index, name in self.names.items()}
        self._folded = {folded(name): index for index, name in self.names.items()}

    def index(self, name: str, where: str) -> int:
        index = self._exact.get(name, self._folded.get(folded(name)))
        if index is not None:
            return class_index(index - self._task.label_offset, self._task, where)
        if (number := whole_number(name)) is not None:
            return class_index(number, self._task, where)
        if not name:
            raise UserError(f"{where}: the class is missing.")
        raise UserError(f"{where}: {self._source} has no class {name[:60]!r}.{suggest(name[:60], self._exact)}")


@dataclass(frozen=True)
class Labelled:
    """In the pixels of the upright image."""

    box: list[float]
    label: int
    crowd: bool = False
    outline: Any = None
    """Polygons or RLE, as in COCO. The reader has not checked it."""
    keypoints: list[float] | None = None
    """x, y and visibility of each point in turn."""
    area: float | None = None

    @property
    def row(self) -> list[float]:
        return [*self.box, self.label, int(self.crowd)]


def check_size(path: Path, sample: Sample, width: object = None, height: object = None) -> None:
    """`width` and `height` are what the labels say of the image, if anything."""
    if not sample.get("width"):
        raise UserError(f"{path}: {sample['path']} is not an image, so it has no size to place labels by.")
    stated, actual = (whole_number(str(width)), whole_number(str(height))), (sample["width"], sample["height"])
    if all(stated) and stated != actual:
        turned = stated[::-1] == actual
        cause = (
            "It was labelled the other way up: try the other `preprocess.exif`." if turned else "Was it resized since?"
        )
        raise UserError(
            f"{path} says that {sample['path']} is {stated[0]}x{stated[1]} pixels, and it is {actual[0]}x{actual[1]}, "
            f"so its labels are in other units. {cause}"
        )
