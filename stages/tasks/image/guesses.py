"""Whether a model's output is a picture."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from stages.lib.scoring.evidence import Evidence, Reading, Support, correlation
from stages.lib.scoring.maps import planes
from stages.lib.scoring.pictures import channels_last

ALIKE = 0.7


def guesses(evidence: Evidence) -> Iterator[Reading]:
    if not (only := evidence.only()):
        return
    made = [maps for value in only[1] if value.ndim == 4 and (maps := planes(value, evidence.size)) is not None]
    if not made or len(made[0]) not in (1, 3, 4) or made[0].shape[1] < evidence.size[0]:
        return
    task: dict[str, Any] = {"type": "image"}
    low, high = min(each.min() for each in made), max(each.max() for each in made)
    if evidence.is_real and (high > 16 or low < -0.6):
        task["range"] = [0, 255] if high > 16 else [-1, 1]
    likeness = np.median([_likeness(*pair) for pair in zip(evidence.inputs, made, strict=False)])
    # One map from a colour image may follow its brightness and still be something else, such as depth.
    if abs(likeness) > ALIKE and (len(made[0]) > 1 or not evidence.has_colour or (likeness > 0 and high < 1.5)):
        yield Reading(task, Support.SHOWN, "the output looks like the input")
    elif made[0].shape[1] > evidence.size[0] or len(made[0]) == 3:
        yield Reading(task, Support.LIKELY, "the output has the shape of a picture")


def _likeness(given: np.ndarray, made: np.ndarray) -> float:
    pixels = channels_last(given[:1] if given.ndim == 4 else given)
    if pixels is None:
        return 0.0
    shrunk = cv2.resize(made.mean(axis=0, dtype=np.float32), pixels.shape[1::-1], interpolation=cv2.INTER_AREA)
    return correlation(pixels.mean(axis=2), shrunk)
