"""Task `detection`: COCO mAP against labels, and agreement with the float model's confident detections."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lib.samples.samples import Sample
from stages.lib.scoring.outputs import Arrays
from stages.lib.scoring.scorer import ENOUGH_LABELLED, Scorer, Setup
from stages.tasks.detection.average_precision import IOU_THRESHOLDS, BoxStore, average_precision
from stages.tasks.detection.boxes import Detections, iou
from stages.tasks.detection.decoder import Decoder, on_source
from stages.tasks.detection.formats import decoded

# Counts of distinct scores.
FEW, MANY = 2, 20


@dataclass(frozen=True)
class ImageDetections:
    """One image's detections, on the source image. `reach` is how far the float model's go across the input."""

    reference: Detections
    candidate: Detections
    truth: np.ndarray | None
    reach: float


class DetectionScorer(Scorer[ImageDetections]):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._decoder = Decoder(setup)
        self._truth, self._reference, self._candidate = BoxStore(), BoxStore(), BoxStore()
        self._labelled: list[bool] = []
        self._classes: int | None = None
        self._best_score = self._reach = 0.0
        self._levels: set[float] = set()
        self._float_levels: set[float] = set()
        self._tables: dict[str, dict[int, np.ndarray]] | None = None

    def aligned(self, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
        return self._decoder.matched(reference, candidate)

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> ImageDetections:
        return self._detections(sample, self._decoder.detect(reference), self._decoder.detect(candidate))

    def measure_decoded(self, sample: Sample, reference: Arrays, results: Arrays) -> ImageDetections:
        found = decoded(results["boxes"], results["scores"], results["labels"])
        return self._detections(
            sample, self._decoder.detect(reference), self._decoder.sound(found).best(self._decoder.most)
        )

    def _detections(self, sample: Sample, expected: Detections, given: Detections) -> ImageDetections:
        truth = None
        if self.setup.labels and "boxes" in sample.entry:
            truth = np.array(sample.entry["boxes"], np.float64).reshape(-1, 6)
            if len(truth) and expected.classes:
                self.setup.check_class(sample, int(truth[:, 4].max()), expected.classes)
        centres = (expected.boxes[:1, :2] + expected.boxes[:1, 2:]) / 2
        reach = float((centres / self._decoder.size[::-1]).max(initial=0))
        return ImageDetections(on_source(expected, sample), on_source(given, sample), truth, reach)

    def record(self, measured: ImageDetections) -> None:
        image, truth = len(self._labelled), measured.truth
        self._labelled.append(truth is not None)
        self._reference.add(image, measured.reference)
        self._candidate.add(image, measured.candidate)
        if truth is not None:
            self._truth.add(
                image, Detections(truth[:, :4], np.ones(len(truth)), truth[:, 4].astype(int)), truth[:, 5] > 0
            )
        for levels, found in ((self._levels, measured.candidate), (self._float_levels, measured.reference)):
            if len(levels) < MANY:
                levels.update(found.scores.tolist())
        self._classes = measured.reference.classes
        self._best_score = max(self._best_score, float(measured.reference.scores.max(initial=0)))
        self._reach = max(self._reach, measured.reach)
        self._tables = None

    @property
    def _confident(self) -> float:
        """A model that is never sure is held to what it is surest of."""
        threshold = self._decoder.task.confident_threshold
        return threshold if self._best_score >= threshold else self._best_score / 2

    def _by_class(self) -> dict[str, dict[int, np.ndarray]]:
        if self._tables is None:
            self._tables = {"ap": {}, "float_ap": {}, "agreement": {}}
            labelled = np.array(self._labelled)
            for label in sorted(self._truth.counts.keys() | self._reference.counts.keys()):
                truth, expected, given = (
                    store.of_class(label) for store in (self._truth, self._reference, self._candidate)
                )
                results = {
                    "ap": average_precision(truth, given[labelled[given["image"]]]),
                    "float_ap": average_precision(truth, expected[labelled[expected["image"]]]),
                    "agreement": average_precision(
                        expected[expected["score"] >= self._confident], given, IOU_THRESHOLDS[:1]
                    ),
                }
                for key, result in results.items():
                    if result is not None:
                        self._tables[key][label] = result
        return self._tables

    def metrics(self) -> dict[str, float]:
        means = {key: np.mean(list(table.values()), axis=0) for key, table in self._by_class().items() if table}
        found = {}
        if "ap" in means:
            found = {"map": means["ap"].mean(), "float_map": means["float_ap"].mean()}
            found |= {"map50": means["ap"][0], "float_map50": means["float_ap"][0]}
        if "agreement" in means:
            found["agreement"] = means["agreement"][0]
        return {key: round(float(value), 2) for key, value in found.items()}

    def classes(self) -> list[dict[str, Any]]:
        tables = self._by_class()
        return [
            {
                "class": self.setup.class_name(label),
                "ap": round(float(ap.mean()), 2),
                "float_ap": round(float(tables["float_ap"][label].mean()), 2) if tables["ap"] else 100.0,
                "boxes": self._truth.counts[label] if tables["ap"] else None,
            }
            for label, ap in (tables["ap"] or tables["agreement"]).items()
        ]

    def loss(self, measured: ImageDetections) -> float:
        """The confidence that the two do not share: boxes lost, gained, moved or weakened."""
        expected, given = (self._shown(found) for found in (measured.reference, measured.candidate))
        return _unmatched(expected, measured.candidate) + _unmatched(given, measured.reference)

    def _shown(self, found: Detections) -> Detections:
        return found[found.scores >= self._decoder.task.confident_threshold]

    def example(self, sample: Sample, measured: ImageDetections) -> dict[str, Any]:
        def drawn(found: Detections, others: Detections) -> list[dict[str, Any]]:
            boxes = np.asarray(sample.geometry.to_input(found.boxes), np.float64).round(1).tolist()
            columns = boxes, found.labels.tolist(), found.scores.tolist(), map(any, _same(found, others))
            name = self.setup.class_name
            return [
                {"box": box, "class": name(label), "index": label, "score": round(score, 2), "shared": shared}
                for box, label, score, shared in zip(*columns, strict=True)
            ]

        expected, given = self._shown(measured.reference), self._shown(measured.candidate)
        return {"boxes": {"float": drawn(expected, given), "artifact": drawn(given, expected)}}

    def collapse(self) -> str | None:
        if self._reference.counts and not self._candidate.counts:
            return "no detections"
        # As when probabilities share one 8-bit scale with pixels.
        if len(self._levels) <= FEW and min(len(self._float_levels), self._candidate.counts.total()) >= MANY:
            return "every detection scores " + " or ".join(f"{level:.3g}" for level in sorted(self._levels))
        return None

    def doubts(self) -> list[str]:
        found = [self.setup.class_count_doubt(self._classes)]
        frame = (
            f"`task.box_frame`, the [height, width] that boxes are measured in; it is now {list(self._decoder.frame)}."
        )
        if self._reach > 1.5:
            found.append(f"The float model's boxes lie far outside its input. Set {frame}")
        elif 0 < self._reach * min(self._decoder.size) <= 1.5:
            found.append(f"The float model's boxes all lie in one pixel, as if they were normalised. Set {frame}")
        elif not self._reference.counts:
            found.append("The float model detects nothing, so there is no `agreement`. Check `preprocess` and `task`.")
        if self._best_score > 1.01:
            found.append(f"The float model's scores reach {self._best_score:.3g}, not 1. Check `task.format`.")
        if self._classes is None and self._truth.counts and self._reference.counts:
            unseen = sum(count for label, count in self._truth.counts.items() if label not in self._reference.counts)
            if unseen > self._truth.counts.total() / 2:
                found.append(
                    "Most labelled boxes are of classes that the model never names: they may be out of its range."
                )
        return [doubt for doubt in found if doubt]

    def float_failure(self) -> str | None:
        map50, count = self.metrics().get("float_map50"), sum(self._labelled)
        if map50 is not None and map50 < (5 if self.doubts() else 0.5 if count >= ENOUGH_LABELLED else 0):
            return f"mAP50 {map50:.1f} on {count} labelled images"
        return None


def _same(found: Detections, others: Detections) -> np.ndarray:
    return (iou(found.boxes, others.boxes) >= 0.5) & (found.labels[:, None] == others.labels)


def _unmatched(shown: Detections, others: Detections) -> float:
    return float((shown.scores - (_same(shown, others) * others.scores).max(axis=1, initial=0)).clip(0).sum())


SCORER = DetectionScorer
