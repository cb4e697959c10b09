"""One image's result: `detections`, best first, each with a `mask` in COCO's uncompressed RLE."""

from typing import Any

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.outputs import Arrays
from stages.tasks.instances.decoder import MaskDecoder


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    return MaskDecoder(decoding).results(outputs, geometry)
