"""A labelled sample gains `masks`: a PNG of each pixel's class plus one, with 0 for the pixels that are not scored."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from faster_coco_eval.core import mask as coco_masks

from stages.lib.declare.errors import UserError
from stages.lib.labels.files import Labels, Sample
from stages.lib.samples.ignored import Ignored
from stages.tasks.detection.labels.coco import read_coco
from stages.tasks.detection.labels.objects import Labelled
from stages.tasks.detection.labels.outlines import check_outlined, encoded_mask
from stages.tasks.detection.labels.yolo import read_yolo
from stages.tasks.segmentation.decoder import MAX_CLASS
from stages.tasks.segmentation.png_masks import read_png_masks
from stages.tasks.segmentation.settings import SegmentationTask

KEY = "masks"
FORMATS = ("coco", "masks", "yolo")


def read(
    format: str, path: Path, task: SegmentationTask, root: Path, samples: list[Sample], ignored: Ignored
) -> Labels:
    maps: Iterator[tuple[int, np.ndarray]]
    if format == "masks":
        found, maps = read_png_masks(path, task, root, samples, ignored)
    else:
        if format == "coco":
            found = read_coco(path, task, task.category_ids, root, samples, "outlines", first=1)
        else:
            found = read_yolo(path, task, root, samples, ignored, "outlines")
        check_outlined(path, found)
        # YOLO has no class for the background.
        shift, objects = int(format == "yolo"), sorted(found.by_sample.items())
        found.names = {0: "background"} | {index + shift: name for index, name in found.names.items()}
        if len(found.names) == 2:
            # With one class there is only foreground and background, and a crowd is foreground.
            objects = [(index, [replace(each, crowd=False) for each in row]) for index, row in objects]
        maps = ((index, _painted(row, shift, samples[index], path)) for index, row in objects)
    found.by_sample = dict.fromkeys(found.by_sample)
    found.masks = ((index, _as_png(classes, samples[index], path)) for index, classes in maps)
    return found


def _painted(objects: list[Labelled], shift: int, sample: Sample, path: Path) -> np.ndarray:
    """Smaller objects lie over larger ones. A crowd, or a box with no outline, is -1."""
    classes = np.zeros((sample["height"], sample["width"]), np.int32, order="F")
    masks = [(encoded_mask(each, sample, path), each) for each in objects]
    for mask, each in sorted(masks, key=lambda pair: -int(coco_masks.area(pair[0]))):
        classes[coco_masks.decode(mask).view(bool)] = -1 if each.crowd or not each.outline else each.label + shift
    return classes


def _as_png(classes: np.ndarray, sample: Sample, path: Path) -> bytes:
    if (highest := classes.max()) > MAX_CLASS:
        raise UserError(f"{path}: {sample['path']} is labelled with class {highest}, and the limit is {MAX_CLASS}.")
    stored: np.ndarray = np.ascontiguousarray(classes + 1, np.uint8 if highest < 255 else np.uint16)
    return cv2.imencode(".png", stored)[1].tobytes()
