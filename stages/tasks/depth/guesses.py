"""Whether a model's one map holds distances."""

from collections.abc import Iterator

import numpy as np

from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support, mentions
from stages.lib.scoring.maps import are_probabilities, planes

COARSEST_STRIDE = 8


def guesses(evidence: Evidence) -> Iterator[Reading]:
    if not (only := evidence.only()) or only[1][0].ndim < 3 or only[1][0].dtype.kind != "f":
        return
    maps = planes(only[1][0], evidence.size)
    if maps is None or len(maps) > 1 or not 1 <= evidence.size[0] / maps.shape[1] <= COARSEST_STRIDE:
        return
    values = np.concatenate([value.ravel() for value in only[1]])
    support, why = Support.POSSIBLE, "the output is one map"
    if mentions(only[0], "depth", "disp"):
        support, why = Support.NAMED, "the output is one map, and is named as depth is"
    elif evidence.has_colour and values.min() >= 0 and not are_probabilities(values) and (values % 1).any():
        support, why = Support.LIKELY, "the output is one map of positive numbers that are no probabilities"
    yield Reading({"type": "depth"}, support, why, IMAGENET)
