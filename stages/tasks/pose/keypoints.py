"""What the two pose scorers share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.samples import Sample
from stages.lib.scoring.maps import points_on_input
from stages.tasks.detection.average_precision import Overlap
from stages.tasks.detection.store import Shape
from stages.tasks.pose.decoder import COCO_KEYPOINTS
from stages.tasks.pose.settings import PoseTask

USUAL_SIGMA = 0.05
# COCO scores this many people in an image.
MOST_OBJECTS = 20
# The share of its box that an object is taken to cover where its area is not known, as in xtcocotools.
AREA_SHARE = 0.53
# Between COCO's 17 keypoints: the face, the arms, the trunk and the legs.
LINKS = (
    (0, 1), (0, 2), (1, 3), (2, 4), (5, 7), (7, 9), (6, 8), (8, 10),
    (5, 6), (5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16),
)  # fmt: skip


def links(count: int) -> tuple[tuple[int, int], ...]:
    """For the report: the pairs of keypoints to join with a line."""
    return LINKS if count == COCO_KEYPOINTS else ()


def keypoint_overlap(task: PoseTask, count: int) -> Overlap:
    if task.sigmas and len(task.sigmas) != count:
        raise UserError(f"task.sigmas has {len(task.sigmas)} values, and the model has {count} keypoints.")
    sigmas = task.sigmas or (None if count == COCO_KEYPOINTS else [USUAL_SIGMA] * count)
    return Overlap("keypoints", sigmas=tuple(sigmas) if sigmas else None, most=MOST_OBJECTS)


def as_shape(points: np.ndarray, box: Sequence[float], area: float | None = None) -> Shape:
    """The last column of `points` says which of them count, if this object serves as a truth."""
    return {
        "keypoints": points.ravel().tolist(),
        "num_keypoints": int(np.count_nonzero(points[:, 2])),
        "area": area or AREA_SHARE * (box[2] - box[0]) * (box[3] - box[1]),
    }


def labelled_shapes(sample: Sample, count: int, path: str) -> list[Shape]:
    entry = sample.entry
    if entry["keypoints"] and len(entry["keypoints"][0]) != 3 * count:
        raise UserError(
            f"{path} has {len(entry['keypoints'][0]) // 3} keypoints for each object, and the model has {count}. "
            "Check that the labels are this model's, or set `task.keypoints`."
        )
    columns = zip(entry["keypoints"], entry["boxes"], entry["areas"], strict=True)
    return [as_shape(np.reshape(points, (-1, 3)), box, area) for points, box, area in columns]


def drawn(objects: np.ndarray, sample: Sample, least: float) -> list[Any]:
    """For the report: each object's points on the input, with None for those that score under `least`."""
    rows = points_on_input(objects, sample.geometry).astype(np.float64).tolist()
    return [[[round(x, 1), round(y, 1)] if score >= least else None for x, y, score in row] for row in rows]
