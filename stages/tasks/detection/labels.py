"""A labelled sample gains `boxes`: rows of (left, top, right, bottom, class, is crowd), on the upright image."""

from dataclasses import replace
from pathlib import Path

from stages.lib.declare.errors import UserError
from stages.lib.labels.coco import read_coco
from stages.lib.labels.common import Labels, Sample, Wanted
from stages.lib.labels.voc import read_voc
from stages.lib.labels.yolo import read_yolo
from stages.lib.samples.ignored import Ignored
from stages.tasks.detection.settings import DetectionTask

KEY = "boxes"
FORMATS = ("coco", "yolo", "voc")


def read(format: str, path: Path, task: DetectionTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    return as_rows(read_objects(format, path, task, root, samples, ignored, "boxes"))


def read_objects(
    format: str, path: Path, task: DetectionTask, root: Path, samples: list[Sample], ignored: Ignored, wanted: Wanted
) -> Labels:
    """Each sample gets a list of `Labelled`."""
    if format == "coco":
        found = read_coco(path, task, task.category_ids, root, samples, wanted)
    elif format == "voc":
        found = read_voc(path, task, root, samples, ignored)
    else:
        found = read_yolo(path, task, root, samples, ignored, wanted)
    if not any(found.by_sample.values()):
        raise UserError(
            f"{path} has no box on any of the {len(samples)} holdout images, so there is no mAP to measure."
        )
    return found


def as_rows(found: Labels) -> Labels:
    return replace(found, by_sample={index: [each.row for each in row] for index, row in found.by_sample.items()})
