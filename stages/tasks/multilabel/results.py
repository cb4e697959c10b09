"""One image's result: its `tags`, best first, each with a `class`, a `name` and a `score`."""

from typing import Any

import numpy as np

from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding
from stages.lib.scoring.maps import are_probabilities, sigmoid
from stages.tasks.classification.results import described, likeliest, vector
from stages.tasks.multilabel.settings import MultilabelTask


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding[MultilabelTask]) -> dict[str, Any]:
    scores = probabilities(outputs, decoding)
    return {"tags": described(scores, likeliest(scores, int((scores >= decoding.task.threshold).sum())), decoding)}


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    """The largest change of a tag's score, as a share of the best."""
    first, second = (
        {(each["class"], each["name"]): each["score"] for each in side["tags"]} for side in (expected, given)
    )
    changes = [abs(first.get(key, 0) - second.get(key, 0)) for key in first | second]
    return float(max(changes, default=0) / max([*first.values(), *second.values(), 1e-6]))


def confidence(outputs: Arrays, decoding: Decoding[MultilabelTask]) -> float:
    """It is 1 when one tag is certain, and another is out of the question."""
    scores = probabilities(outputs, decoding)
    return float(scores.max() - (scores.min() if len(scores) > 1 else 0))


def probabilities(outputs: Arrays, decoding: Decoding[MultilabelTask]) -> np.ndarray:
    values = vector(outputs, decoding)
    activation = decoding.task.activation or ("none" if are_probabilities(values) else "sigmoid")
    return sigmoid(values) if activation == "sigmoid" else values
