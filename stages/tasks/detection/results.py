"""One image's result: {"detections": [{"box": [x0, y0, x1, y1], "score", "class", "name"}]}, best first."""

from typing import Any

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.outputs import Arrays
from stages.tasks.detection.decoder import Decoder
from stages.tasks.detection.distance import confidence_of, distance_of_detections


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    return Decoder(decoding).results(outputs, geometry)


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    return distance_of_detections(expected["detections"], given["detections"])


def confidence(outputs: Arrays, decoding: Decoding) -> float:
    return confidence_of(Decoder(decoding).detect(outputs))
