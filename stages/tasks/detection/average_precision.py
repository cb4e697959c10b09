"""COCO average precision, by faster-coco-eval.

The library wants a dict for every box, about a kilobyte. So boxes wait in a temporary file, and it is handed
one class of a few images at a time.
"""

import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from stages.tasks.detection.boxes import Detections, corner_and_size

ROW = np.dtype([("image", "i4"), ("label", "i4"), ("box", "f4", 4), ("score", "f4"), ("crowd", "?")])
ROWS_A_READ = 1 << 16
IMAGES_AT_ONCE = 100
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


class BoxStore:
    """The boxes of many images."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(ROWS_A_READ * ROW.itemsize)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.counts: Counter[int] = Counter()

    def add(self, image: int, found: Detections, crowd: np.ndarray | bool = False) -> None:
        rows = np.empty(len(found), ROW)
        rows["image"], rows["label"], rows["crowd"] = image, found.labels, crowd
        rows["box"], rows["score"] = corner_and_size(found.boxes), found.scores
        self._file.seek(0, 2)
        self._file.write(rows.tobytes())
        self.counts.update(found.labels.tolist())

    def of_class(self, label: int) -> np.ndarray:
        return np.concatenate([np.empty(0, ROW), *(rows[rows["label"] == label] for rows in self._chunks())])

    def _chunks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while chunk := self._file.read(ROWS_A_READ * ROW.itemsize):
            yield np.frombuffer(chunk, ROW)


def average_precision(
    truth: np.ndarray, found: np.ndarray, thresholds: np.ndarray = IOU_THRESHOLDS
) -> np.ndarray | None:
    """One class's AP at each IoU threshold, in 0-100; None if there is nothing of it to find."""
    if truth["crowd"].all():
        return None
    if len(found) == 0:
        return np.zeros(len(thresholds))
    images = np.union1d(truth["image"], found["image"])
    most = int(np.bincount(found["image"]).max())
    matches = []
    for some in np.split(images, range(IMAGES_AT_ONCE, len(images), IMAGES_AT_ONCE)):
        evaluation = _matched(_dataset(truth, some), _dataset(found, some), thresholds, most)
        matches += evaluation._evalImgs_cpp
    # The library has no public way to join runs. A test holds this against one whole run.
    evaluation._evalImgs_cpp, evaluation._paramsEval.imgIds = matches, images.tolist()
    evaluation.accumulate()
    return 100 * evaluation.eval["precision"][:, :, 0, 0, 0].mean(axis=1)


def _matched(truth: COCO, found: COCO, thresholds: np.ndarray, most: int) -> COCOeval_faster:
    evaluation = COCOeval_faster(truth, found, "bbox", separate_eval=True)
    evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
    evaluation.params.iouThrs, evaluation.params.maxDets = thresholds, [most]
    evaluation.evaluate()
    return evaluation


def _dataset(rows: np.ndarray, images: np.ndarray) -> COCO:
    rows = rows[(images[0] <= rows["image"]) & (rows["image"] <= images[-1])]
    columns = zip(*(rows[key].tolist() for key in ("image", "box", "score", "crowd")), strict=True)
    annotations = [
        {"id": number, "image_id": image, "category_id": 1, "bbox": box, "area": 1.0, "score": score, "iscrowd": +crowd}
        for number, (image, box, score, crowd) in enumerate(columns, 1)
    ]
    return COCO({"images": [{"id": i} for i in images.tolist()], "annotations": annotations, "categories": [{"id": 1}]})
