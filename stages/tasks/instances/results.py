"""One image's result: `detections`, best first, each with a `mask` in COCO's uncompressed RLE."""

from typing import Any

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.outputs import Arrays
from stages.tasks.detection.distance import confidence_of, distance_of_detections
from stages.tasks.instances.decoder import MaskDecoder


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    return MaskDecoder(decoding).results(outputs, geometry)


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    return distance_of_detections(expected["detections"], given["detections"])


def confidence(outputs: Arrays, decoding: Decoding) -> float:
    return confidence_of(MaskDecoder(decoding).detect(outputs))
