"""Whether a model's output is CTC scores along a line of text."""

import string
from collections.abc import Iterator
from typing import Any

import numpy as np

from stages.lib.scoring.evidence import Evidence, Reading, Support

USUAL_CHARACTERS = (string.digits, string.digits + string.ascii_lowercase, string.digits + string.ascii_letters)
# The share of the steps that are blank.
MOSTLY_BLANK = 0.3


def guesses(evidence: Evidence) -> Iterator[Reading]:
    if not (only := evidence.only()) or only[1][0].squeeze().ndim != 2 or only[1][0].dtype.kind != "f":
        return
    (height, width), (steps, count) = evidence.size, only[1][0].squeeze().shape
    if width < 1.5 * height or not 4 <= steps <= width or count < 5 or len({each.shape for each in only[1]}) > 1:
        return
    best = np.stack([value.squeeze().argmax(axis=1) for value in only[1]])
    first, last = (best == 0).mean(), (best == count - 1).mean()
    task: dict[str, Any] = {"type": "text"} | ({"blank": "last"} if last > first else {})
    # RapidOCR's exports list their characters, one on each line.
    stated, notes = evidence.metadata.get("character", "").splitlines(), {}
    if stated and count - len(stated) in (1, 2):
        task |= {"characters": "".join(stated)} if set(map(len, stated)) == {1} else {"classes": stated}
    elif usual := next((each for each in USUAL_CHARACTERS if len(each) == count - 1), None):
        task["characters"], notes = usual, {"characters": "the usual ones for this many; the graph does not hold them"}
    why = "the input is a wide strip, and the output has scores for each step along it"
    support = Support.SHOWN if max(first, last) > MOSTLY_BLANK else Support.POSSIBLE
    resizes = {"resize": "stretch"}, {"resize": "letterbox", "align": "top-left", "pad": 128}
    yield Reading(task, support, why, {"mean": 127.5, "std": 127.5}, resizes, notes)
