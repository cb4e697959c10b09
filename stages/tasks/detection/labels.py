"""A labelled sample gains `boxes`: rows of (left, top, right, bottom, class, is crowd), on the upright image."""

from pathlib import Path

from stages.lib.core.errors import UserError
from stages.lib.samples.ignored import Ignored
from stages.lib.scoring.label_files import Labels, Sample
from stages.tasks.detection.coco import read_coco
from stages.tasks.detection.settings import DetectionTask
from stages.tasks.detection.yolo import read_yolo

KEY = "boxes"
FORMATS = ("coco", "yolo")


def read(format: str, path: Path, task: DetectionTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    found = read_coco(path, task, root, samples) if format == "coco" else read_yolo(path, task, root, samples, ignored)
    if not any(found.by_sample.values()):
        raise UserError(
            f"{path} has no box on any of the {len(samples)} holdout images, so there is no mAP to measure."
        )
    return found
