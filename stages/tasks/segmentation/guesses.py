"""Whether a model's output gives each pixel a class."""

from collections.abc import Iterator

import numpy as np

from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support
from stages.lib.scoring.maps import are_probabilities, planes

COARSEST_STRIDE, MOST_CLASSES = 16, 255
# The share of pixels that have their neighbour's class. In a map of features it is far lower.
SMOOTH = 0.85


def guesses(evidence: Evidence) -> Iterator[Reading]:
    # Deep supervision adds coarser or auxiliary maps after the one that counts.
    name, value = next(iter(evidence.first.items()))
    every = [planes(each, evidence.size) for each in evidence.first.values()]
    if value.ndim < 3 or (maps := every[0]) is None or any(each is None or len(each) != len(maps) for each in every):
        return
    strides = np.array(evidence.size) / maps.shape[1:]
    if len(maps) > MOST_CLASSES or strides.max() > min(COARSEST_STRIDE, 1.15 * strides.min()) or strides.min() < 1:
        return
    stack = np.stack([np.asarray(planes(run[name], evidence.size)) for run in evidence.runs])
    task = {"type": "segmentation"} | ({"outputs": [name]} if len(every) > 1 else {})
    support, why = _support(stack, evidence.is_real)
    if len({each.shape for each in evidence.first.values()}) > 1:
        support = Support.POSSIBLE
    yield Reading(task, support, why, IMAGENET if len(maps) > 2 else {})


def _support(stack: np.ndarray, is_real: bool) -> tuple[Support, str]:
    if stack.shape[1] == 1 and stack.dtype.kind != "f":
        return Support.SHOWN, "the output is a map of whole numbers, taken for class indices"
    if stack.shape[1] == 1:
        if are_probabilities(stack) and (np.abs(stack - 0.5) > 0.4).mean() > 0.6:
            return Support.SHOWN, "the output is one map, mostly near 0 or 1"
        if stack.min() < -3:
            return Support.LIKELY, "the output is one map, whose values look like logits"
        return Support.POSSIBLE, "the output is one map"
    if are_probabilities(stack) and np.allclose(stack.sum(axis=1), 1, atol=0.01):
        return Support.SHOWN, "at each pixel, the output's maps are probabilities that add up to 1"
    best = stack.argmax(axis=1)
    if is_real and np.ptp(stack) > 3 and (best[..., 1:] == best[..., :-1]).mean() > SMOOTH:
        return Support.LIKELY, "the output's maps divide your images into regions"
    return Support.POSSIBLE, "the output is a stack of maps"
