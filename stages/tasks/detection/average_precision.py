"""COCO average precision of boxes, masks and keypoints, by faster-coco-eval.

The library wants a dict for every object, about a kilobyte. So it is handed one class of a few images at a time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from stages.tasks.detection.resampling import Matches
from stages.tasks.detection.store import Rows

IMAGES_AT_ONCE = 100
THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10))


@dataclass(frozen=True)
class Overlap:
    """How a detection is matched with a true object."""

    kind: str = "bbox"
    """The library's `iouType`."""
    thresholds: tuple[float, ...] = THRESHOLDS
    sigmas: tuple[float, ...] | None = None
    most: int | None = None
    """How many of an image's detections count."""


BOXES = Overlap()


@dataclass(frozen=True)
class Precision:
    by_threshold: np.ndarray
    """In 0-100."""
    matches: Matches | None = None


def average_precision(truth: Rows, found: Rows, overlap: Overlap = BOXES, keep: bool = False) -> Precision | None:
    """One class's AP; None if there is nothing of it to find. With `keep`, also the matches that it came from."""
    if truth.table["crowd"].all():
        return None
    images = np.union1d(truth.table["image"], found.table["image"])
    most = overlap.most or int(np.bincount(found.table["image"]).max(initial=1))
    matches = []
    for some in np.split(images, range(IMAGES_AT_ONCE, len(images), IMAGES_AT_ONCE)):
        evaluation = _matched(_dataset(truth, some, overlap), _dataset(found, some, overlap), overlap, most)
        matches += evaluation._evalImgs_cpp
    # The library has no public way to join runs. A test checks this against one whole run.
    evaluation._evalImgs_cpp, evaluation._paramsEval.imgIds = matches, images.tolist()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][:, :, 0, 0, 0]
    if precision.min() < 0:
        return None
    kept = Matches.of(images, (each.__getstate__() for each in matches), len(overlap.thresholds)) if keep else None
    return Precision(100 * precision.mean(axis=1), kept)


def _matched(truth: COCO, found: COCO, overlap: Overlap, most: int) -> COCOeval_faster:
    evaluation = COCOeval_faster(
        truth, found, overlap.kind, separate_eval=True, kpt_oks_sigmas=overlap.sigmas, rle_iou_max_workers=1
    )
    evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
    evaluation.params.iouThrs, evaluation.params.maxDets = np.array(overlap.thresholds), [most]
    evaluation.params.catIds = [1]
    evaluation.evaluate()
    return evaluation


def _dataset(rows: Rows, images: np.ndarray, overlap: Overlap) -> COCO:
    rows = rows.where((images[0] <= rows.table["image"]) & (rows.table["image"] <= images[-1]))
    columns = zip(*(rows.table[key].tolist() for key in ("image", "box", "score", "crowd")), strict=True)
    annotations = [
        {"id": number, "image_id": image, "category_id": 1, "bbox": box, "area": 1.0, "score": score, "iscrowd": +crowd}
        for number, (image, box, score, crowd) in enumerate(columns, 1)
    ]
    records: dict[int, dict[str, Any]] = {image: {"id": image} for image in images.tolist()}
    if overlap.kind != "bbox":
        for annotation, shape in zip(annotations, rows.read_shapes(), strict=True):
            annotation.update(shape)
            if "segmentation" in shape:
                record = records[annotation["image_id"]]
                record["height"], record["width"] = shape["segmentation"]["size"]
    return COCO({"images": list(records.values()), "annotations": annotations, "categories": [{"id": 1}]})
