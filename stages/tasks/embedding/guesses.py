"""Whether a model's one vector is an embedding."""

from collections.abc import Iterator

import numpy as np

from stages.lib.scoring.evidence import Evidence, Reading, Support, mentions

SHORTEST = 16


def guesses(evidence: Evidence) -> Iterator[Reading]:
    if not (only := evidence.only()) or not SHORTEST <= only[1][0].size == max(only[1][0].shape, default=0):
        return
    name, vectors = only
    task = {"type": "embedding"}
    if all(abs(np.linalg.norm(vector) - 1) < 0.001 and vector.min() < 0 for vector in vectors):
        yield Reading(task, Support.SHOWN, "the output is a vector of length 1")
    elif mentions(name, "embed", "feat", "descriptor", "reid"):
        yield Reading(task, Support.SHOWN, "the output is one vector, and is named as embeddings are")
    elif vectors[0].size % 64 == 0:
        yield Reading(task, Support.LIKELY, f"the output is one vector of {vectors[0].size}, a usual size for these")
