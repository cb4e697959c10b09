"""What the label readers share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import Task

Sample = dict[str, Any]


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
    text = text.strip()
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
