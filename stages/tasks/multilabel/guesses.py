"""Whether a model's one vector holds independent scores."""

from collections.abc import Iterator

import numpy as np

from stages.lib.scoring.evidence import Evidence, Reading, Support, mentions
from stages.lib.scoring.maps import are_probabilities

# Logits of tags that are mostly absent lie below this. Those of a softmax are centred on zero.
ABSENT = -3


def guesses(evidence: Evidence) -> Iterator[Reading]:
    if (scores := evidence.vectors()) is None:
        return
    are_sigmoids = are_probabilities(scores)
    if are_sigmoids and scores.shape[1] > 1 and np.allclose(scores.sum(axis=1), 1, atol=0.01):
        return
    is_named = mentions(next(iter(evidence.first)), "tag", "attr", "multi")
    support, why = Support.POSSIBLE, "the output is one vector"
    if are_sigmoids and (is_named or (np.abs(scores - 0.5) > 0.35).mean() > 0.5):
        support, why = Support.SHOWN, "the output's values are probabilities that do not add up to 1"
    elif evidence.is_real and np.median(scores) < ABSENT and (is_named or (scores > 0).any()):
        support, why = Support.LIKELY, "the output is one vector of logits, most of them far below zero"
    task = {"type": "multilabel", "activation": "none" if are_sigmoids else "sigmoid"}
    yield Reading(task, support, why)
