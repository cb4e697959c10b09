"""A labelled object, as every format's reader gives it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stages.lib.declare.errors import UserError
from stages.lib.labels.files import Sample, whole_number

Wanted = Literal["boxes", "outlines", "keypoints"]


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
