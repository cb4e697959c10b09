"""A labelled sample gains `masks`: a PNG of each pixel's class plus one, with 0 for the pixels that are not scored.

It is painted from outlines, or read from a PNG in which a pixel's value, or its place in the palette, is its class.
"""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from faster_coco_eval.core import mask as coco_masks
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.labels.classes import ClassNumbers
from stages.lib.labels.common import Labelled, Labels, Sample, Source, check_size
from stages.lib.labels.matching import common_ending, match_files
from stages.lib.labels.objects import count_objects, read_objects, without_crowds
from stages.lib.labels.outlines import check_outlined, encoded_mask
from stages.lib.samples.ignored import Ignored
from stages.lib.step.console import warn
from stages.tasks.segmentation.results import MAX_CLASS
from stages.tasks.segmentation.settings import SegmentationTask

KEY = "masks"
FORMATS = ("coco", "masks", "yolo", "labelme")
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
        # Outlines have no class for the background.
        found = read_objects(source, "outlines", task.category_ids, first=1)
        check_outlined(path, found)
        found.names = {0: "background"} | found.names
        if len(found.names) == 2:
            # With one class there is only foreground and background, and a crowd is foreground.
            without_crowds(found)
        count_objects(found, "outlines")
        objects = sorted(found.by_sample.items())
        maps = ((index, _painted(row, samples[index], path)) for index, row in objects)
    found.by_sample = dict.fromkeys(found.by_sample)
    found.masks = ((index, _as_png(classes, samples[index], path)) for index, classes in maps)
    return found


def _painted(objects: list[Labelled], sample: Sample, path: Path) -> np.ndarray:
    """Smaller objects lie over larger ones. A crowd, or a box with no outline, is -1."""
    classes = np.zeros((sample["height"], sample["width"]), np.int32, order="F")
    masks = [(encoded_mask(each, sample, path), each) for each in objects]
    for mask, each in sorted(masks, key=lambda pair: -int(coco_masks.area(pair[0]))):
        classes[coco_masks.decode(mask).view(bool)] = -1 if each.ignored or not each.outline else each.label
    return classes


def _as_png(classes: np.ndarray, sample: Sample, path: Path) -> bytes:
    if (highest := classes.max()) > MAX_CLASS:
        raise UserError(f"{path}: {sample['path']} is labelled with class {highest}, and the limit is {MAX_CLASS}.")
    stored: np.ndarray = np.ascontiguousarray(classes + 1, np.uint8 if highest < 255 else np.uint16)
    return cv2.imencode(".png", stored)[1].tobytes()


def read_png_masks(source: Source[SegmentationTask]) -> tuple[Labels, Iterator[tuple[int, np.ndarray]]]:
    """Also gives each sample's classes, with -1 for the pixels that are not scored."""
    path, task, samples, files = source.path, source.task, source.samples, source.files(".png")
    matches = dict(sorted(match_files(files, source, common_ending(files, samples)).items()))
    counts = np.zeros(1 << 16, np.int64)
    for index, file in matches.items():
        counts += np.bincount(_values(file, samples[index]).ravel(), minlength=len(counts))
    is_binary = _is_black_and_white(counts)
    scored = [value for value in np.flatnonzero(counts).tolist() if value != task.ignore_index]
    if not is_binary and not scored:
        raise UserError(f"{path}: every pixel has the value of `task.ignore_index`, so there is nothing to score.")

    numbers, classes = ClassNumbers(task, source.listed_names()), np.full(len(counts), -1, np.int32)
    if is_binary:
        classes[: WHITE + 1] = np.arange(WHITE + 1) > WHITE // 2
    else:
        # With `label_offset: -1`, the value 0 is not scored, as in ADE20K.
        scored = [value for value in scored if value + task.label_offset >= 0] or scored
        classes[scored] = [numbers.of_number(value, str(path)) for value in scored]
    if (unscored := counts[classes < 0].sum() / counts.sum()) > 0.5:
        warn(
            f"{unscored:.0%} of the pixels in {path} are not scored, since they have the value of `task.ignore_index`."
        )
    maps = ((index, classes[_values(file, samples[index])]) for index, file in matches.items())
    return Labels(dict(matches), numbers.names), maps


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
