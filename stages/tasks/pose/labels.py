"""A labelled sample gains `boxes`, as for detection, and for each box its `keypoints` and its `areas`."""

from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, listing
from stages.lib.labels.common import Labelled, Labels, Sample, Source
from stages.lib.samples.ignored import Ignored
from stages.tasks.detection.labels import as_rows, read_boxes
from stages.tasks.pose.settings import PoseTask

KEY = "boxes"
FORMATS = ("coco", "yolo")


def read(format: str, path: Path, task: PoseTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    source = Source(format, path, task, root, samples, ignored)
    found = read_boxes(source, "keypoints")
    marked = {index: [each for each in row if each.is_marked] for index, row in found.by_sample.items()}
    counts = {len(each.keypoints or ()) // 3 for row in found.by_sample.values() for each in row} - {0}
    if not any(marked.values()):
        raise UserError(f"{path} has no keypoints on any of the {len(samples)} holdout images.")
    if len(counts) > 1:
        raise UserError(f"{path} has objects with {listing(sorted(counts))} keypoints. All must have the same number.")
    [count] = counts
    if task.crops:
        found.parts = {
            index: [_keys([one], count) | {KEY: [one.row], "region": _region(one, task.box_scale)} for one in row]
            for index, row in marked.items()
        }
    else:
        found.more = {index: _keys(row, count) for index, row in found.by_sample.items()}
    return as_rows(found)


def _keys(objects: list[Labelled], count: int) -> dict[str, Any]:
    return {
        "keypoints": [each.keypoints or [0] * 3 * count for each in objects],
        "areas": [each.area for each in objects],
    }


def _region(found: Labelled, scale: float) -> list[float]:
    left, top, right, bottom = found.box
    across, down = (right - left) * (scale - 1) / 2, (bottom - top) * (scale - 1) / 2
    return [round(side, 3) for side in (left - across, top - down, right + across, bottom + down)]
