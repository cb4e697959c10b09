"""A labelled sample gains `boxes`: rows of (left, top, right, bottom, class, is crowd), on the upright image."""

from dataclasses import replace
from pathlib import Path

from stages.lib.declare.errors import UserError
from stages.lib.labels.coco import read_coco
from stages.lib.labels.common import Labels, Sample, Source, Wanted
from stages.lib.labels.voc import read_voc
from stages.lib.labels.yolo import read_yolo
from stages.lib.samples.ignored import Ignored
from stages.tasks.detection.settings import DetectionTask

KEY = "boxes"
FORMATS = ("coco", "yolo", "voc")


def read(format: str, path: Path, task: DetectionTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    source = Source(format, path, task, root, samples, ignored)
    return as_rows(read_objects(source, "boxes"))


def read_objects(source: Source[DetectionTask], wanted: Wanted) -> Labels:
    """Each sample gets a list of `Labelled`."""
    if source.format == "coco":
        found = read_coco(source, source.task.category_ids, wanted)
    else:
        found = read_voc(source) if source.format == "voc" else read_yolo(source, wanted)
    if not any(found.by_sample.values()):
        count = len(source.samples)
        raise UserError(f"{source.path} has no box on any of the {count} holdout images, so no mAP can be measured.")
    return found


def as_rows(found: Labels) -> Labels:
    return replace(found, by_sample={index: [each.row for each in row] for index, row in found.by_sample.items()})
