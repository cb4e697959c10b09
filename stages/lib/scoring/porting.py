"""Sentences that several tasks need for an export's manifest.

A task's module `porting` has `steps(outputs, decoding)`, which says in words what its `results` does to such outputs.
"""

import numpy as np

from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.maps import planes
from stages.lib.scoring.outputs import Arrays, shapes

TO_IMAGE = (
    "Map x and y back to the image: subtract the padding (or add the crop's offset), and multiply by the image's side "
    "over its resized side."
)
IF_LOGITS = "If any is under -0.5 or over 1.5, they are logits, so take their sigmoid."
RUN_LENGTHS = "run.py prints a mask as COCO's uncompressed RLE: lengths of runs, column by column, starting with zeros."


def origin(outputs: Arrays, decoding: Decoding, what: str) -> str:
    """Where `what` comes from."""
    chosen = shapes(decoding.chosen(outputs))
    return (
        f"Call {decoding.task.function} on {chosen}. It gives {what}." if decoding.function else f"{chosen} is {what}."
    )


def axes_of(value: np.ndarray, size: tuple[int, int], channel: str) -> str:
    """The order of a map's last axes."""
    view = planes(value, size)
    if view is None or value.ndim == 2:
        return "[row, column]"
    return f"[{channel}, row, column]" if view.shape == value.shape[-3:] else f"[row, column, {channel}]"
