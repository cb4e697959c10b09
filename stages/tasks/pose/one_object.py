"""Task `pose`, for a model that shows one object: keypoint AP against labels, and the share of points that stay put."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lib.samples.samples import Sample
from stages.lib.scoring.margins import Mean
from stages.lib.scoring.outputs import Arrays
from stages.lib.scoring.scorer import ENOUGH_LABELLED, Scorer, Setup
from stages.tasks.detection.boxes import Detections
from stages.tasks.detection.scorer import PROOF_OF_DECODING, labelled_boxes
from stages.tasks.detection.tally import Objects, Tally
from stages.tasks.pose.decoder import one_object, one_object_on_source
from stages.tasks.pose.keypoints import as_shape, drawn, keypoint_overlap, labelled_shapes, links
from stages.tasks.pose.settings import KEYPOINT_MAP, PoseTask

FRAME = "Set `task.box_frame`, the [height, width] that they are measured in, or check `task.format`."
FAULTS = {
    "bunched": f"The float model's keypoints all lie within a few pixels, as if they were normalised. {FRAME}",
    "outside": f"The float model's keypoints lie outside its input. {FRAME}",
}


@dataclass(frozen=True)
class Points:
    """In the pixels of the input."""

    sample: Sample
    reference: np.ndarray
    candidate: np.ndarray
    stayed: float | None
    """The share of float's confident points that the artifact puts in the same place."""


class OneObjectScorer(Scorer[Points]):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.task, PoseTask)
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
        self._tally.add(truth, expected, given, same_image="region" in sample.entry and sample.name == self._last_image)
        self._last_image = sample.name

    def _objects(self, on_input: np.ndarray, sample: Sample) -> Objects:
        points = one_object_on_source(on_input, sample.geometry)
        box = np.concatenate([points[:, :2].min(axis=0), points[:, :2].max(axis=0)])
        score = points[:, 2].mean(keepdims=True)
        return Objects(Detections(box[None], score, np.zeros(1, int)), [as_shape(points, box.tolist(), 1.0)])

    def metrics(self) -> dict[str, float]:
        found = self._tally.scores(KEYPOINT_MAP.name) if self._tally else {}
        return found if self.unscored() else found | {"agreement": round(self._stayed.value, 2)}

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
        score, count = self._float_score(), len(self._tally.labelled) if self._tally else 0
        if score is not None and score < (5 if self.misfits() else 0.5 if count >= ENOUGH_LABELLED else 0):
            return f"keypoint AP50 {score:.1f} on {count} labelled images"
        return None
