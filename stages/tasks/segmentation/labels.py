"""A labelled sample gains `masks`: a PNG of each pixel's class plus one, with 0 for the pixels that are not scored.

It is painted from outlines, or read from a PNG in which a pixel's value, or its place in the palette, is its class.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from faster_coco_eval.core import mask as coco_masks
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.labels.coco import read_coco
from stages.lib.labels.common import Labelled, Labels, Sample, Source, check_size, class_index
from stages.lib.labels.matching import base_names, match_files
from stages.lib.labels.outlines import check_outlined, encoded_mask
from stages.lib.labels.yolo import read_yolo
from stages.lib.samples.ignored import Ignored
from stages.tasks.segmentation.results import MAX_CLASS
from stages.tasks.segmentation.settings import SegmentationTask

KEY = "masks"
FORMATS = ("coco", "masks", "yolo")
WHITE = 255
# Black and white masks with soft edges use more greys than this, on few of their pixels.
MANY_GREYS, SOFT_SHARE = 64, 0.2


def read(
    format: str, path: Path, task: SegmentationTask, root: Path, samples: list[Sample], ignored: Ignored
) -> Labels:
    source = Source(format, path, task, root, samples, ignored)
    maps: Iterator[tuple[int, np.ndarray]]
    if format == "masks":
        found, maps = read_png_masks(source)
    else:
        if format == "coco":
            found = read_coco(source, task.category_ids, "outlines", first=1)
        else:
            found = read_yolo(source, "outlines")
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


def read_png_masks(source: Source[SegmentationTask]) -> tuple[Labels, Iterator[tuple[int, np.ndarray]]]:
    """Also gives each sample's classes, with -1 for the pixels that are not scored."""
    path, task, samples, files = source.path, source.task, source.samples, source.files(".png")
    matches = dict(sorted(match_files(files, source, _common_ending(files, samples)).items()))
    counts = np.zeros(1 << 16, np.int64)
    for index, file in matches.items():
        counts += np.bincount(_values(file, samples[index]).ravel(), minlength=len(counts))
    is_binary = _is_black_and_white(counts)
    scored = [value for value in np.flatnonzero(counts).tolist() if value != task.ignore_index]
    if not is_binary and not scored:
        raise UserError(f"{path}: every pixel has the value of `task.ignore_index`, so there is nothing to score.")

    def classes(values: np.ndarray) -> np.ndarray:
        if is_binary:
            return (values > WHITE // 2).astype(np.int32)
        # With `label_offset: -1`, the value 0 is not scored, as in ADE20K.
        return np.where(values == task.ignore_index, -1, (values.astype(np.int32) + task.label_offset).clip(-1))

    if not is_binary:
        class_index(scored[-1], task, str(path))
    names = dict(enumerate(source.listed_names(), task.label_offset))
    maps = ((index, classes(_values(file, samples[index]))) for index, file in matches.items())
    return Labels(dict(matches), names), maps


def _common_ending(files: list[Path], samples: list[Sample]) -> str:
    """Such as `_mask`."""
    if base_names(samples) & {file.stem.casefold() for file in files}:
        return ""
    endings = {re.search(r"([-_.][A-Za-z_]+)?$", file.stem) for file in files}
    shortest = min((ending[0] for ending in endings if ending), key=len, default="")
    return shortest if all(file.stem.endswith(shortest) for file in files) else ""


def _is_black_and_white(counts: np.ndarray) -> bool:
    greys = counts[1:WHITE]
    if not counts[WHITE] or counts[WHITE + 1 :].any():
        return False
    return not greys.any() or bool(np.count_nonzero(greys) > MANY_GREYS and greys.sum() < SOFT_SHARE * counts.sum())


def _values(file: Path, sample: Sample) -> np.ndarray:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            check_size(file, sample, *image.size)
            values = np.asarray(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{file} cannot be read as a PNG mask: {error}.") from None
    if values.ndim == 3 and values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise UserError(
            f"{file} is in colour, so it does not say which class each pixel is. "
            "Save it as a grey or palette PNG whose values are the class indices."
        )
    return (values[..., 0] if values.ndim == 3 else values).astype(np.uint16)
