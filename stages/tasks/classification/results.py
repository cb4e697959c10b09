"""One image's result: its five likeliest `classes`, best first, each with a `class`, a `name` and a `score`."""

from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding
from stages.lib.scoring.maps import are_probabilities, softmax


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    scores = probabilities(outputs, decoding)
    return {"classes": described(scores, likeliest(scores, 5), decoding)}


def described(scores: np.ndarray, indices: list[int], decoding: Decoding) -> list[dict[str, Any]]:
    return [{"class": i, "name": decoding.class_name(i), "score": round(float(scores[i]), 6)} for i in indices]


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    """The largest change of a class's score, as a share of the best. One that is not listed has at most the lowest."""
    first, second = (
        {(each["class"], each["name"]): each["score"] for each in side["classes"]} for side in (expected, given)
    )
    changes = (
        abs(score - other[key]) if key in other else score - min(other.values())
        for one, other in ((first, second), (second, first))
        for key, score in one.items()
    )
    return float(max(changes) / max(*first.values(), *second.values()))


def vector(outputs: Arrays, decoding: Decoding) -> np.ndarray:
    reader = f"A {decoding.task.type} task"
    value = decoding.one_array(outputs, reader)
    if value.size == 0 or value.size != max(value.shape, default=1):
        raise UserError(
            f"{reader} needs one score for each class, and the output has shape {list(value.shape)}. "
            "Change `task.type`, or reduce it in a `task.function`."
        )
    if value.size == 1 and value.dtype.kind != "f":
        raise UserError("The output is a class index, and scores are needed. Name their output in `task.outputs`.")
    return np.nan_to_num(value.astype(np.float64).ravel(), nan=-1e30, posinf=1e30, neginf=-1e30)


def probabilities(outputs: Arrays, decoding: Decoding) -> np.ndarray:
    """Applies a softmax, unless the model has applied that or sigmoids."""
    scores = vector(outputs, decoding)
    if scores.size == 1:
        raise UserError(
            "The output is one score, so its top class is always the same. Set `task.type: multilabel`, "
            "or give a `task.function` that returns a score for each of the two classes."
        )
    return (
        scores if are_probabilities(scores) or (scores.min() >= 0 and abs(scores.sum() - 1) < 0.05) else softmax(scores)
    )


def likeliest(scores: np.ndarray, count: int) -> list[int]:
    return np.argsort(-scores, kind="stable")[:count].tolist()
