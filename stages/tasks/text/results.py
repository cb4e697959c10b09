"""One image's result: its `text`, by greedy CTC decoding."""

import difflib
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding
from stages.tasks.text.settings import TextTask


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding[TextTask]) -> dict[str, Any]:
    return {"text": read_line(outputs, decoding)}


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    return 1 - difflib.SequenceMatcher(None, expected["text"], given["text"], autojunk=False).ratio()


def confidence(outputs: Arrays, decoding: Decoding[TextTask]) -> float:
    """It is 1 for a line of eight different characters."""
    return min(1.0, len(set(read_line(outputs, decoding))) / 8)


def read_line(outputs: Arrays, decoding: Decoding[TextTask]) -> str:
    """Where the characters are not known, each is written as its index in brackets."""
    task = decoding.task
    if decoding.function:
        if not isinstance(line := decoding.call(outputs), str):
            raise UserError(f"task.function must return a string, and it returned a {type(line).__name__}.")
        return line
    tokens = task.tokens
    scores = step_scores(decoding.one_array(outputs, "A text task"), len(tokens))
    best = scores.argmax(axis=1)
    kept = best[(best != (0 if task.blank == "first" else scores.shape[1] - 1)) & (np.diff(best, prepend=-1) != 0)]
    indices = (kept - (task.blank == "first")).tolist()
    # PaddleOCR's models have one more character than their list: the space.
    tokens.append(" ")
    return "".join(tokens[index] if len(tokens) > 1 else f"[{index}]" for index in indices).strip()


def step_scores(value: np.ndarray, characters: int) -> np.ndarray:
    """A row for each step. The batch may be the first axis or the second."""
    table = value.squeeze()
    table = table[:, 0] if table.ndim == 3 and len(value) > 1 else table
    if table.ndim != 2 or not table.size or table.dtype.kind != "f":
        raise UserError(
            f"A text task needs scores as [1, steps, characters + 1], and the output has {list(value.shape)}. "
            "Change `task.type`, or decode it in a `task.function`."
        )
    for count in (characters + 1, characters + 2):
        for view in (table, table.T):
            if not characters or view.shape[1] == count:
                return view
    raise UserError(
        f"task.characters has {characters} characters, so each step needs {characters + 1} scores with the blank, "
        f"and the output has shape {list(value.shape)}."
    )
