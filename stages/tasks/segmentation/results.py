"""One image's result: `segments`, one for each class that is present, each with a `mask` in COCO's uncompressed RLE."""

from typing import Any

import numpy as np

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.maps import run_lengths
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
