"""Which of a model's outputs a task reads."""

from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.task import Task

Arrays = dict[str, np.ndarray]


def first_row(outputs: Arrays, batch: int) -> Arrays:
    """A fixed batch is filled with repeats of one sample, which must count once."""
    if batch == 1:
        return outputs
    return {name: value[:1] if value.shape[:1] == (batch,) else value for name, value in outputs.items()}


def check_names(task: Task, names: list[str]) -> None:
    for name in task.outputs or []:
        if name not in names:
            raise UserError(
                f"task.outputs: the model has no output {name!r}, only {listing(names)}.{suggest(name, names)}"
            )


def only_output(outputs: Arrays, what: str) -> np.ndarray:
    if len(outputs) != 1:
        raise UserError(f"{what} reads one output, and there are {shapes(outputs)}. Name it in `task.outputs`.")
    return next(iter(outputs.values()))


def shapes(outputs: Arrays) -> str:
    return listing(f"{name} {list(value.shape)}" for name, value in outputs.items())


def numbers(value: Any) -> np.ndarray:
    """What a user's function returned, as an array."""
    try:
        return np.asarray(value, dtype=np.float32)
    except (TypeError, ValueError):
        raise UserError(f"task.function returned a {type(value).__name__} where an array of numbers belongs.") from None
