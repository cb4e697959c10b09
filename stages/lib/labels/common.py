"""What every reader of labels is given and what it gives, and how it reads a number."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import Task
from stages.lib.samples.ignored import Ignored, files_under
from stages.lib.step.files import read_names, read_text

NAME_LIST = "classes.txt"
# Of a file that is not for the whole data set.
MAX_BYTES = 16 << 20
# Neither is missed. A crowd forgives whatever is found inside it, and a difficult object only what matches it.
CROWD, DIFFICULT = 1, 2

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

    def listed_names(self) -> dict[int, str]:
        """The lines of the folder's classes.txt, if it has one, by number."""
        files = (file for file in sorted(self.path.iterdir()) if file.name.casefold() == NAME_LIST and file.is_file())
        file = next((file for file in files if file not in self.ignored), None)
        return dict(enumerate(read_names(file, MAX_BYTES))) if file else {}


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
    in_sorted_order: bool = False
    """Whether the classes count in the order of their names only for want of any other."""
    scored: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    set_aside: Counter[str] = field(default_factory=Counter)
    """Counts of objects. Those that are not scored go by the reason, and are only set aside if that is as intended."""


def whole_number(text: str) -> int | None:
    """Spreadsheets and numpy write 3 as 3.0, 3,00 or 3.0e+00. '1,000' and '1.000' could be either of two numbers."""
    text = unicodedata.normalize("NFKC", text).strip()
    if re.fullmatch(r"[+-]?[0-9]{1,9}([.,](0{0,2}|0{4,}))?", text):
        return int(re.split(r"[.,]", text)[0])
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+?0?[0-8]", text) and float(text).is_integer():
        return int(float(text))
    return None


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e12


def parse_json(path: Path, kept: Container[str], max_bytes: int) -> Any:
    """Whatever is not under a key in `kept` is dropped as it is parsed."""
    try:
        return json.loads(
            read_text(path, max_bytes), object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k in kept}
        )
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} is nested too deeply, or holds too long a number, to be a file of labels.") from None


@dataclass(frozen=True)
class Labelled:
    """In the pixels of the upright image."""

    box: list[float]
    label: int
    ignored: int = 0
    """`CROWD` or `DIFFICULT`, if it is either."""
    outline: Any = None
    """Polygons or RLE, as in COCO. The reader has not checked it."""
    keypoints: list[float] | None = None
    """x, y and visibility of each point in turn."""
    area: float | None = None

    @property
    def row(self) -> list[float]:
        return [*self.box, self.label, self.ignored]

    @property
    def is_marked(self) -> bool:
        return not self.ignored and any((self.keypoints or [])[2::3])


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
