"""One image's result: {"detections": [{"box": [x0, y0, x1, y1], "score", "class", "name"}]}, best first."""

from typing import Any

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.outputs import Arrays
from stages.tasks.detection.decoder import Decoder


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    return Decoder(decoding).results(outputs, geometry)
