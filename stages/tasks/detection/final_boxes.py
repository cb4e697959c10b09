"""Format `boxes`, and what a user's function returns: one row for each object, with its score and its class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.scoring.outputs import Arrays, numbers, shapes
from stages.tasks.detection.boxes import Detections, corners_by_name
from stages.tasks.detection.settings import DetectionTask

USUAL_COLUMNS = ("x0", "y0", "x1", "y1", "score", "class")


def final_boxes(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    name, columns = box_output(outputs, task, extra)
    rows = outputs[name].reshape(-1, len(columns) + extra).astype(np.float32)
    parts: Arrays = {role: rows[:, columns.index(role)] for role in ("class", "score") if role in columns}
    beside = {other: value for other, value in outputs.items() if other != name and value.size == len(rows)}
    parts |= scores_and_classes(beside, [role for role in ("class", "score") if role not in parts], task)
    if "score" not in parts:
        raise _misfit(outputs, task, extra)
    found = decoded(corners_by_name(rows, columns), parts["score"], parts.get("class", np.zeros(len(rows))))
    return replace(found, extra=rows[:, len(columns) :])


def box_output(outputs: Arrays, task: DetectionTask, extra: int) -> tuple[str, list[str]]:
    deepest = max(value.ndim for value in outputs.values())
    widths = [len(task.columns)] if task.columns else [6] if len(outputs) == 1 else [4, 5]
    for width in widths:
        names = [name for name, value in outputs.items() if value.shape[-1:] == (width + extra,)]
        if len(names := [name for name in names if outputs[name].ndim == deepest]) == 1:
            return names[0], list(task.columns or USUAL_COLUMNS[:width])
    raise _misfit(outputs, task, extra)


def scores_and_classes(beside: Arrays, roles: list[str], task: DetectionTask) -> Arrays:
    """Empty where it is in doubt which output is which."""
    if len(beside) == 1 and roles:
        return {roles[-1]: next(iter(beside.values()))}
    by_type = [name for name, value in beside.items() if value.dtype.kind in "iu"]
    by_name = [name for name in beside if "label" in name.casefold() or "class" in name.casefold()]
    for classes in (by_type, by_name, list(beside)[:1] if task.outputs else []):
        if len(beside) == len(roles) == 2 and len(classes) == 1:
            return {"class" if name in classes else "score": value for name, value in beside.items()}
    if beside and roles == ["class"]:
        raise UserError(f"Any of the outputs {shapes(beside)} could hold the classes. Choose in `task.outputs`.")
    return {}


def _misfit(outputs: Arrays, task: DetectionTask, extra: int) -> UserError:
    expected = f"labels [1, N], boxes [1, N, {4 + extra}] and scores [1, N], or one output [1, N, {6 + extra}]"
    if task.columns:
        expected = f"one output [1, N, {len(task.columns) + extra}], and a score in it or in an output [1, N]"
    return UserError(
        f"Format boxes expects {expected}, and the outputs are {shapes(outputs)}. Check `task.format` and "
        "`task.columns`, or name the labels, the boxes and the scores in `task.outputs`, in that order."
    )


def from_function(result: Any, extra: str | None) -> Detections:
    """`extra` names a fourth array, which has one entry for each box."""
    keys = ["boxes", "scores", "labels", *filter(None, [extra])]
    if isinstance(result, Mapping):
        result = [result[key] for key in keys if key in result]
    if isinstance(result, tuple | list) and len(result) == len(keys):
        found, scores, labels, *more = (numbers(part) for part in result)
        fits = all(part.size == scores.size == 0 or (part.ndim == 3 and len(part) == scores.size) for part in more)
        if fits and found.size == 4 * scores.size == 4 * labels.size and (found.size == 0 or found.shape[-1] == 4):
            return replace(decoded(found, scores, labels), extra=more[0] if more else None)
    last = f", labels [N] and {extra} [N, ., .]" if extra else " and labels [N]"
    raise UserError(f"task.function must return boxes [N, 4], scores [N]{last}, as a tuple or a dict.")


def decoded(found: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Detections:
    whole = np.nan_to_num(labels.astype(np.float64)).clip(-1, 2**31 - 1).round().astype(np.int64)
    return Detections(found.reshape(-1, 4).astype(np.float32), scores.ravel().astype(np.float32), whole.ravel())
