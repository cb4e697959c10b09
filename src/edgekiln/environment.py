"""The environment variables and the cores that decide how things run. None of them is part of a hash."""

import os
import re

from edgekiln.errors import UserError


def choice(variable: str, *choices: str) -> str:
    """The variable's value, which must be one of `choices`. The first is the default."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise UserError(f"{variable} is {value!r}. Set it to one of: {', '.join(choices)}.")
    return value


def size(variable: str, default: str) -> int:
    """The variable's value in bytes. It is written as for Docker's --memory."""
    value = os.environ.get(variable) or default
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", value.strip().lower())
    if not found:
        raise UserError(f"{variable} is {value!r}. Set it to a size, such as 500m or 8g.")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
