"""Task `instances`: COCO's mask AP against labels, and at IoU 0.5 against the float model's confident masks."""

import json
from typing import Any

import numpy as np
from faster_coco_eval.core import mask as coco_masks

from stages.lib.labels.mask_file import read_masks
from stages.lib.samples.samples import Sample
from stages.lib.scoring.maps import from_run_lengths, map_on_input
from stages.lib.scoring.pictures import painted
from stages.lib.scoring.scorer import Setup
from stages.tasks.detection.average_precision import Objects, Overlap, Shape
from stages.tasks.detection.boxes import Detections
from stages.tasks.detection.scorer import DetectionScorer, ImageDetections
from stages.tasks.instances.results import MaskDecoder
from stages.tasks.instances.settings import InstancesTask


class InstancesScorer(DetectionScorer):
    decoder_class = MaskDecoder
    loosest_title = "mask AP50"

    def __init__(self, setup: Setup[InstancesTask]) -> None:
        super().__init__(setup)
        self._images = self._float_filled = self._filled = 0

    def overlaps(self) -> tuple[Overlap, Overlap]:
        return Overlap("segm"), Overlap("segm", (0.5,))

    def shapes(self, found: Detections) -> list[Shape]:
        assert found.extra is not None
        # A mask with no pixels overlaps nothing, not even its equal, so it is no truth for `agreement`.
        return [
            {"segmentation": coco_masks.frPyObjects(mask, *mask["size"]), "iscrowd": int(_is_empty(mask))}
            for mask in found.extra
        ]

    def true_shapes(self, sample: Sample) -> list[Shape]:
        assert self.setup.labels is not None
        return [{"segmentation": mask} for mask in json.loads(read_masks(self.setup.labels, sample.entry))]

    def record(self, measured: ImageDetections) -> None:
        super().record(measured)
        self._images += len(measured.reference.found) > 0
        self._float_filled += _best_is_filled(measured.reference)
        self._filled += _best_is_filled(measured.candidate)

    def similarity(self, first: Objects, second: Objects) -> np.ndarray:
        if not (first.shapes and second.shapes):
            return super().similarity(first, second)
        masks = [[shape["segmentation"] for shape in objects.shapes] for objects in (first, second)]
        return np.asarray(coco_masks.iou(masks[0], masks[1], [0] * len(second.shapes)))

    def example(self, sample: Sample, measured: ImageDetections) -> dict[str, Any]:
        layers = {}
        for side, found in self.shown(measured).items():
            assert found.extra is not None
            colors = np.zeros((sample.geometry.height, sample.geometry.width), np.uint16)
            for label, mask in zip(found.labels[::-1], found.extra[::-1], strict=True):
                colors[from_run_lengths(mask)] = label % 1024 + 1
            layers[side] = painted(map_on_input(colors, self.decoder.size, sample.geometry))
        return super().example(sample, measured) | {"masks": layers}

    def fault(self) -> str | None:
        if self._float_filled < self._images / 2:
            return super().fault() or "Most of the float model's masks are empty. Check `task.format` and `outputs`."
        return super().fault()

    def collapse(self) -> str | None:
        if self._float_filled and not self._filled and self.tally.candidate.counts:
            return "empty masks"
        return super().collapse()


def _is_empty(mask: dict[str, Any]) -> bool:
    return len(mask["counts"]) < 2


def _best_is_filled(objects: Objects) -> bool:
    return objects.found.extra is not None and not all(map(_is_empty, objects.found.extra[:1]))


SCORER = InstancesScorer
