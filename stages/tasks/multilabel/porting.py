"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

from stages.lib.scoring.decoding import Arrays, Decoding, origin
from stages.tasks.multilabel.results import probabilities
from stages.tasks.multilabel.settings import MultilabelTask


def steps(outputs: Arrays, decoding: Decoding[MultilabelTask]) -> Iterator[str]:
    yield origin(outputs, decoding, f"an independent score for each of {len(probabilities(outputs, decoding))} tags")
    yield {
        "sigmoid": "They are logits, so take the sigmoid of each.",
        "none": "They are probabilities already.",
        None: "If all lie from 0 to 1, they are probabilities. Otherwise take the sigmoid of each.",
    }[decoding.task.activation]
    yield f"The image has each tag whose probability is at least {decoding.task.threshold}."
