"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

import numpy as np

from stages.lib.scoring.decoding import IF_LOGITS, RUN_LENGTHS, Arrays, Decoding, axes_of, origin
from stages.tasks.segmentation.results import class_map
from stages.tasks.segmentation.settings import SegmentationTask


def steps(outputs: Arrays, decoding: Decoding[SegmentationTask]) -> Iterator[str]:
    found, (height, width) = class_map(outputs, decoding), decoding.input_size
    axes = axes_of(np.asarray(decoding.one_array(outputs, "A segmentation task")), (height, width), "class")
    yield origin(outputs, decoding, f"a map over the input, as {axes}")
    resize = f"Resize it to a width of {width} and a height of {height}"
    if found.classes is None:
        yield f"Its values are class indices. {resize}, by the nearest cell."
    elif found.is_probability:
        yield f"{resize}, bilinearly. Its values are probabilities. {IF_LOGITS}"
        yield f"A pixel is class 1 above {decoding.task.threshold}, and otherwise class 0."
    else:
        yield f"{resize}, bilinearly. Each pixel has the best of the {found.classes} classes."
    yield "Undo the padding and the resizing, by the nearest pixel. What a crop left out is class 0."
    yield RUN_LENGTHS
