"""One image's result: `detections`, best first, each with a `mask` in COCO's uncompressed RLE."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding, shapes
from stages.lib.scoring.maps import map_on_source, planes, run_lengths
from stages.tasks.detection.boxes import Detections
from stages.tasks.detection.results import Decoder
from stages.tasks.detection.results import distance as distance
from stages.tasks.instances.settings import InstancesTask


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding[InstancesTask]) -> dict[str, Any]:
    return MaskDecoder(decoding).results(outputs, geometry)


def confidence(outputs: Arrays, decoding: Decoding[InstancesTask]) -> float:
    return MaskDecoder(decoding).confidence(outputs)


class MaskDecoder(Decoder):
    """Once on the source image, `extra` holds each box's mask as COCO's RLE."""

    extra_name = "masks"

    def tables(self, outputs: Arrays) -> tuple[Arrays, int]:
        name, prototypes = find_prototypes(outputs, self.size)
        return {other: value for other, value in outputs.items() if other != name}, len(prototypes)

    def on_source(self, found: Detections, outputs: Arrays, geometry: Geometry) -> Detections:
        found = super().on_source(found, outputs, geometry)
        masks = np.empty(len(found), object)
        for row, (box, logits) in enumerate(zip(found.boxes.tolist(), self._logits(found, outputs), strict=True)):
            # The pixels whose centres lie in the box.
            left, top, right, bottom = (math.ceil(side - 0.5) for side in box)
            mask = np.zeros((0, 0), bool)
            if left < right and top < bottom:
                mask = map_on_source(logits, self.size, geometry, (left, top, right, bottom)) > 0
            masks[row] = run_lengths(mask, left, top, geometry)
        return replace(found, extra=masks)

    def _logits(self, found: Detections, outputs: Arrays) -> np.ndarray:
        """For each box, a map over the input that is positive on the object."""
        assert found.extra is not None
        if self.format == "function":
            return found.extra - 0.5
        _, prototypes = find_prototypes(self.decoding.chosen(outputs), self.size)
        with np.errstate(all="ignore"):
            return np.tensordot(found.extra, prototypes.astype(np.float32, copy=False), 1)

    def described(self, found: Detections) -> list[dict[str, Any]]:
        assert found.extra is not None
        return [each | {"mask": mask} for each, mask in zip(super().described(found), found.extra, strict=True)]


def find_prototypes(outputs: Arrays, size: tuple[int, int]) -> tuple[str, np.ndarray]:
    """The finest map among the outputs, as (prototype, row, column)."""
    maps = {
        name: each for name, value in outputs.items() if value.ndim == 4 and (each := planes(value, size)) is not None
    }
    if not maps or len(outputs) < 2:
        raise UserError(
            "The task `instances` expects boxes with mask coefficients, and prototypes such as [1, 32, 160, 160]. "
            f"The outputs are {shapes(outputs)}. Check `task.type`, or decode them in a `task.function`."
        )
    return max(maps.items(), key=lambda item: item[1][0].size)
