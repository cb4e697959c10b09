"""One image's result: `segments`, one for each class that is present, each with a `mask` in COCO's uncompressed RLE."""

from typing import Any

import numpy as np

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.maps import from_run_lengths, run_lengths
from stages.lib.scoring.outputs import Arrays
from stages.tasks.segmentation.decoder import class_map


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    pixels = class_map(outputs, decoding).on_source(geometry)
    segments = [
        {
            "class": index,
            "name": decoding.class_name(index),
            "pixels": count,
            "mask": run_lengths(pixels == index, 0, 0, geometry),
        }
        for index, count in enumerate(np.bincount(pixels.ravel()).tolist())
        if count
    ]
    return {"segments": segments}


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    """The pixels whose class differs, as a share of those outside the largest class, and of a hundredth of all."""
    first, second = (
        sum(from_run_lengths(each["mask"]) * each["class"] for each in side["segments"]) for side in (expected, given)
    )
    counts = [each["pixels"] for each in expected["segments"]]
    return float(np.count_nonzero(first != second) / (1.01 * sum(counts) - max(counts)))


def confidence(outputs: Arrays, decoding: Decoding) -> float:
    """It is 1 when the largest class covers no more than half of the image."""
    pixels = class_map(outputs, decoding).pixels
    return min(1.0, 2 * float(1 - np.bincount(pixels.ravel()).max() / pixels.size))
