"""A labelled sample gains `boxes`: rows of (left, top, right, bottom, class, 1 for a crowd or 2 if difficult)."""

from dataclasses import replace
from pathlib import Path

from stages.lib.declare.errors import UserError
from stages.lib.labels.common import Labels, Sample, Source, Wanted
from stages.lib.labels.objects import count_objects, read_objects
from stages.lib.samples.ignored import Ignored
from stages.tasks.detection.settings import DetectionTask

KEY = "boxes"
FORMATS = ("coco", "yolo", "voc", "labelme")


def read(format: str, path: Path, task: DetectionTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    source = Source(format, path, task, root, samples, ignored)
    return as_rows(read_boxes(source, "boxes"))


def read_boxes(source: Source[DetectionTask], wanted: Wanted) -> Labels:
    """Each sample gets a list of `Labelled`."""
    found = read_objects(source, wanted, source.task.category_ids)
    if not any(found.by_sample.values()):
        count = len(source.samples)
        raise UserError(f"{source.path} has no box on any of the {count} holdout images, so no mAP can be measured.")
    count_objects(found, wanted)
    return found


def as_rows(found: Labels) -> Labels:
    return replace(found, by_sample={index: [each.row for each in row] for index, row in found.by_sample.items()})
