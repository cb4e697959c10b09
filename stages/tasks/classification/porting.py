"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

from stages.lib.scoring.decoding import Arrays, Decoding, origin
from stages.tasks.classification.results import probabilities


def steps(outputs: Arrays, decoding: Decoding) -> Iterator[str]:
    yield origin(outputs, decoding, f"a score for each of {len(probabilities(outputs, decoding))} classes")
    yield "If all lie from 0 to 1, they are probabilities. Otherwise take their softmax."
    yield "run.py prints the five highest."
