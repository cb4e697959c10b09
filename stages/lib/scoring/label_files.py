"""What the label readers share."""

import re
from dataclasses import dataclass, field
from typing import Any

from stages.lib.core.errors import UserError
from stages.lib.core.task import Task

Sample = dict[str, Any]


@dataclass
class Labels:
    by_sample: dict[int, Any]
    names: dict[int, str] = field(default_factory=dict)
    ranked: int | None = None
    """How many classes there are, where a class's index is only its place in sorted order."""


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
