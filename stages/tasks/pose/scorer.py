"""Task `pose`: COCO's keypoint AP against labels, and agreement with the float model.

For boxes with keypoints, agreement is that AP with float as the truth. For a model that shows one object, it is the
share of the points that stay put.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.maps import points_on_input
from stages.lib.scoring.margins import Mean
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.detection.average_precision import Objects, Overlap, Shape, Tally
from stages.tasks.detection.boxes import Detections
from stages.tasks.detection.scorer import PROOF_OF_DECODING, DetectionScorer, ImageDetections, labelled_boxes
from stages.tasks.pose.results import COCO_KEYPOINTS, KeypointDecoder, one_object, one_object_on_source
from stages.tasks.pose.settings import KEYPOINT_MAP, PoseTask

VISIBLE = 0.5
FRAME = "Set `task.box_frame`, the [height, width] that they are measured in, or check `task.format`."
FAULTS = {
    "bunched": f"The float model's keypoints all lie within a few pixels, as if they were normalised. {FRAME}",
    "outside": f"The float model's keypoints lie outside its input. {FRAME}",
}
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


class PoseScorer(DetectionScorer):
    decoder_class = KeypointDecoder
    decoder: KeypointDecoder
    loosest_title = "keypoint AP50"

    def __init__(self, setup: Setup[PoseTask]) -> None:
        super().__init__(setup)
        self._points = self._strays = 0

    @property
    def _count(self) -> int:
        return self.decoder.task.keypoints or COCO_KEYPOINTS

    def overlaps(self) -> tuple[Overlap, Overlap]:
        return (keypoint_overlap(self.decoder.task, self._count),) * 2

    def shapes(self, found: Detections) -> list[Shape]:
        assert found.extra is not None
        points = found.extra.copy()
        points[..., 2] = points[..., 2] >= VISIBLE
        return [as_shape(each, box) for each, box in zip(points, found.boxes.tolist(), strict=True)]

    def true_shapes(self, sample: Sample) -> list[Shape]:
        assert self.setup.labels is not None
        return labelled_shapes(sample, self._count, self.setup.labels["path"])

    def record(self, measured: ImageDetections) -> None:
        super().record(measured)
        best = measured.on_input[:1]
        assert best.extra is not None
        for box, points in zip(best.boxes, best.extra, strict=True):
            visible = points[points[:, 2] >= VISIBLE, :2]
            self._points += len(visible)
            self._strays += int((np.abs(visible - (box[:2] + box[2:]) / 2) > box[2:] - box[:2]).any(axis=1).sum())

    def similarity(self, first: Objects, second: Objects) -> np.ndarray:
        own, other = first.found.extra, second.found.extra
        assert own is not None and other is not None
        areas = np.array([shape["area"] for shape in first.shapes]).reshape(-1, 1, 1)
        squares = np.square(own[:, None, :, :2] - other[None, :, :, :2], dtype=np.float64).sum(axis=3)
        return np.exp(-squares / (8 * USUAL_SIGMA**2 * areas + 1e-9)).mean(axis=2)

    def example(self, sample: Sample, measured: ImageDetections) -> dict[str, Any]:
        sides = {side: found.extra for side, found in self.shown(measured).items() if found.extra is not None}
        keypoints = {side: drawn(points, sample, VISIBLE) for side, points in sides.items()}
        return super().example(sample, measured) | {"keypoints": keypoints, "links": links(self._count)}

    def fault(self) -> str | None:
        if self._strays < self._points / 2:
            return super().fault()
        return super().fault() or (
            "The float model's keypoints are invisible, or lie far from their boxes. "
            "Check `task.keypoints` and `task.keypoint_columns`."
        )


@dataclass(frozen=True)
class Points:
    """In the pixels of the input."""

    sample: Sample
    reference: np.ndarray
    candidate: np.ndarray
    stayed: float | None
    """The share of float's confident points that the artifact puts in the same place."""


class OneObjectScorer(Scorer[Points]):
    def __init__(self, setup: Setup[PoseTask]) -> None:
        super().__init__(setup)
        self._task, self._sides = setup.task, np.array(setup.input_size[::-1])
        self._tally: Tally | None = None
        self._stayed = Mean()
        self._faults: Counter[str] = Counter()
        self._count, self._last_image = 0, ""

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Points:
        expected, given = one_object(reference, self.setup), one_object(candidate, self.setup)
        moved = np.hypot(*(expected - given)[expected[:, 2] >= self._task.confident_threshold, :2].T)
        stayed = float((moved <= self._task.distance * self._sides.max()).mean()) if len(moved) else None
        return Points(sample, expected, given, stayed)

    def record(self, measured: Points) -> None:
        self._count += 1
        if measured.stayed is not None:
            self._stayed.add(100 * measured.stayed)
            self.by_sample.add("agreement", 100 * measured.stayed, 1)
        points = measured.reference[:, :2]
        self._faults["bunched"] += bool((np.ptp(points, axis=0) if len(points) > 1 else np.abs(points)).max() < 3)
        self._faults["outside"] += bool((np.abs(points / self._sides - 0.5) > 0.5).any(axis=1).mean() > 0.5)
        if self.setup.labels and "boxes" in measured.sample.entry:
            self._record_labelled(measured, self.setup.labels["path"])

    def _record_labelled(self, measured: Points, path: str) -> None:
        sample, count = measured.sample, len(measured.reference)
        if self._tally is None:
            overlap = keypoint_overlap(self._task, count)
            self._tally = Tally(overlap, overlap, self._task.confident_threshold)
        boxes = labelled_boxes(sample)
        boxes.found.labels[:] = 0
        truth = Objects(boxes.found, labelled_shapes(sample, count, path), boxes.crowd)
        expected, given = (self._objects(points, sample) for points in (measured.reference, measured.candidate))
        same_image = "region" in sample.entry and sample.name == self._last_image
        self._tally.add(truth, expected, given, self.by_sample.place, same_image)
        self._last_image = sample.name

    def _objects(self, on_input: np.ndarray, sample: Sample) -> Objects:
        points = one_object_on_source(on_input, sample.geometry)
        box = np.concatenate([points[:, :2].min(axis=0), points[:, :2].max(axis=0)])
        score = points[:, 2].mean(keepdims=True)
        return Objects(Detections(box[None], score, np.zeros(1, int)), [as_shape(points, box.tolist(), 1.0)])

    def metrics(self) -> dict[str, float]:
        found = self._tally.scores(KEYPOINT_MAP.name) if self._tally else {}
        return found if self.unscored() else found | {"agreement": round(self._stayed.value, 2)}

    def finish(self) -> None:
        if self._tally:
            self._tally.note(self.by_sample, KEYPOINT_MAP.name)

    def resampled_float(self) -> np.ndarray:
        return self._tally.resampled("float") if self._tally else np.array([np.nan])

    def margin(self) -> float | None:
        return self._tally.margin() if self._tally else None if self.unscored() else self._stayed.margin()

    def loss(self, measured: Points) -> float:
        return 0.0 if measured.stayed is None else 1 - measured.stayed

    def example(self, sample: Sample, measured: Points) -> dict[str, Any]:
        # Both sides show the points that float is sure of, so that each can be compared.
        sides = {
            "float": measured.reference,
            "artifact": np.column_stack([measured.candidate[:, :2], measured.reference[:, 2]]),
        }
        least = self._task.confident_threshold
        keypoints = {
            side: drawn(one_object_on_source(each, sample.geometry)[None], sample, least)
            for side, each in sides.items()
        }
        facts = [] if measured.stayed is None else [f"{1 - measured.stayed:.0%} of the keypoints moved"]
        return {"keypoints": keypoints, "links": links(len(measured.reference)), "facts": facts}

    def collapse(self) -> str | None:
        if self._stayed.count >= 8 and self._stayed.value <= 5 and not self.unscored():
            return f"only {self._stayed.value:.1f}% of the keypoints lie where float's do"
        return None

    def unscored(self) -> str | None:
        if not self._stayed.count:
            return "No keypoint of the float model reaches `task.confident_threshold`. Check `preprocess` and `task`."
        fault = next((text for name, text in FAULTS.items() if self._faults[name] > self._count / 2), None)
        return fault if fault and (self._float_score() or 0) < PROOF_OF_DECODING else None

    def _float_score(self) -> float | None:
        return self._tally.mean("float", loosest=True) if self._tally else None

    def float_failure(self) -> str | None:
        return self.failure_in("keypoint AP50", self._float_score(), len(self._tally.labelled) if self._tally else 0)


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


def _scorer(setup: Setup[PoseTask]) -> Scorer[Any]:
    return OneObjectScorer(setup) if setup.task.shows_one_object else PoseScorer(setup)


SCORER = _scorer
