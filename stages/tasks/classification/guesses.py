"""Whether a model's one vector holds class scores."""

from collections.abc import Iterator

import numpy as np

from stages.lib.scoring.decoding import Arrays, Decoding
from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support, mentions
from stages.lib.scoring.maps import are_probabilities
from stages.tasks.classification.results import probabilities

IMAGENET_CLASSES = 1000
# Coordinates and unit vectors span less than this, and logits span more.
LOGIT_SPAN = 2.5


def certainty(outputs: Arrays, decoding: Decoding) -> float:
    """The chance that two draws from its answer agree."""
    return float(np.square(probabilities(outputs, decoding)).sum())


def guesses(evidence: Evidence) -> Iterator[Reading]:
    if (scores := evidence.vectors()) is None or scores.shape[1] < 2:
        return
    side = max(evidence.size)
    crop = {"resize": "crop", "short_side": round(side / 0.875), "interpolation": "pil-bilinear"}
    resizes = crop, {"resize": "stretch"}, crop | {"interpolation": "pil-bicubic"}, crop | {"short_side": side}
    support, why = _support(evidence, next(iter(evidence.first)), scores)
    # With one class more than ImageNet has, the first is the background.
    for offset in [{"label_offset": 1}] * (scores.shape[1] == IMAGENET_CLASSES + 1) + [{}]:
        yield Reading({"type": "classification", **offset}, support, why, crop | IMAGENET, resizes)


def _support(evidence: Evidence, name: str, scores: np.ndarray) -> tuple[Support, str]:
    if evidence.stated("task") == "classify":
        return Support.STATED, "the model's metadata says that it classifies"
    if are_probabilities(scores) and np.allclose(scores.sum(axis=1), 1, atol=0.01):
        return Support.SHOWN, "the output's values are probabilities that add up to 1"
    if are_probabilities(scores) and (scores > 0.5).sum(axis=1).max() > 1:
        return Support.POSSIBLE, "the output is one vector"
    if mentions(name, "logit", "prob", "class", "score"):
        return Support.SHOWN, "the output is one vector, and is named as class scores are"
    if scores.shape[1] in (IMAGENET_CLASSES, IMAGENET_CLASSES + 1):
        return Support.SHOWN, "the output has a value for each of ImageNet's classes"
    are_logits = scores.min() < 0 and np.ptp(scores, axis=1).max() > LOGIT_SPAN
    # Embeddings look much the same, but nearly all have a multiple of 64 values.
    if evidence.is_real and are_logits and len(set(scores.argmax(axis=1))) > 1 and scores.shape[1] % 64:
        return Support.LIKELY, "the output is one vector of logits, whose highest changes from image to image"
    return Support.POSSIBLE, "the output is one vector"
