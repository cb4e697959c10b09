"""Task `detection`: COCO mAP against labels, and agreement with the float model's confident detections."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stages.lib.declare.metrics import Doubt
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.misfits import turned_boxes
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.detection import formats
from stages.tasks.detection.average_precision import BOXES, Objects, Overlap, Shape, Tally
from stages.tasks.detection.boxes import Detections, iou, pair_up
from stages.tasks.detection.operating_point import OperatingPoint, operating_point
from stages.tasks.detection.results import Decoder
from stages.tasks.detection.settings import DetectionTask

# Counts of distinct scores.
FEW, MANY = 2, 20
# An AP at the loosest threshold that no wrong decoder reaches.
PROOF_OF_DECODING = 20
# Noise moves a few scores across the threshold of confidence, but does not change their number this many times.
OTHER_SCALE = 3
FRAME = "Set `task.box_frame`, the [height, width] that boxes are measured in."
FORMAT = "Check `task.format`."
COLUMNS = "Check `task.format` and `task.columns`."
# Each fault, with the share of boxes from which it is no accident.
FAULTS = {
    "normalised": (0.9, f"all lie in one pixel, as if they were normalised. {FRAME}"),
    "cornered": (0.9, f"all lie in a few pixels at the top left, as if they were still offsets from a grid. {FORMAT}"),
    "outside": (0.3, f"lie far outside its input. {FRAME}"),
    "inverted": (0.2, f"end before they start. {COLUMNS}"),
    "tiny": (0.5, f"are about a pixel in size. {FORMAT}"),
    "overhanging": (0.3, f"hang far over the edge of its input. {COLUMNS}"),
}


class Plausibility:
    """Whether the float model's boxes could be real ones. Two models that are decoded wrongly agree on nonsense."""

    def __init__(self, size: tuple[int, int], confident: float) -> None:
        self._sides, self._confident = np.array(size[::-1]), confident
        self._faults: Counter[str] = Counter()
        self._count, self._best_score = 0, 0.0

    def add(self, found: Detections) -> None:
        """One image's detections in the input's pixels, best first."""
        boxes = found.boxes[: max(1, int((found.scores >= self._confident).sum()))]
        start, end = boxes[:, :2], boxes[:, 2:]
        faults = {
            "normalised": (np.abs(boxes) <= 1.5).all(axis=1),
            "cornered": (np.abs(boxes) <= 6).all(axis=1),
            "outside": (np.abs((start + end) / 2 / self._sides - 0.5) > 1).any(axis=1),
            "inverted": (end < start).any(axis=1),
            "tiny": (end - start < 1.5).all(axis=1),
            "overhanging": ((start < -0.2 * self._sides) | (end > 1.2 * self._sides)).any(axis=1),
        }
        self._faults.update({name: int(flags.sum()) for name, flags in faults.items()})
        self._count += len(boxes)
        self._best_score = max(self._best_score, float(found.scores.max(initial=0)))

    def fault(self) -> str | None:
        if not self._count:
            return "The float model detects nothing. Check `preprocess` and `task`."
        if self._best_score > 1.01:
            return f"The float model's scores reach {self._best_score:.3g}, not 1. {COLUMNS}"
        for name, (share, message) in FAULTS.items():
            if self._faults[name] > share * self._count:
                return f"The float model's boxes {message}"
        return None


@dataclass(frozen=True)
class ImageDetections:
    reference: Objects
    candidate: Objects
    truth: Objects | None
    on_input: Detections
    """The float model's detections before they were mapped back and clipped."""
    filling: int | None = None
    """The class that float is confident of in most of its rows, if there is one."""
    turned: Detections | None = None
    """The labels, if they were made for the image the other way up."""


class DetectionScorer(Scorer[ImageDetections]):
    """A task whose boxes come with masks or keypoints has a subclass."""

    decoder_class = Decoder
    loosest_title = "mAP50"

    def __init__(self, setup: Setup[DetectionTask]) -> None:
        super().__init__(setup)
        self.decoder = self.decoder_class(setup)
        self.confident = self.decoder.task.confident_threshold
        self.tally = Tally(*self.overlaps(), self.confident)
        self._plausibility = Plausibility(self.decoder.size, self.confident)
        self._levels: set[float] = set()
        self._float_levels: set[float] = set()
        self._found_in: Counter[int] = Counter()
        self._sure: Counter[str] = Counter()
        self._filled_by: Counter[int | None] = Counter()

    def overlaps(self) -> tuple[Overlap, Overlap]:
        """For the headline metric, and for `agreement`."""
        return BOXES, Overlap(thresholds=(0.5,))

    def shapes(self, found: Detections) -> list[Shape]:
        return []

    def true_shapes(self, sample: Sample) -> list[Shape]:
        return []

    def aligned(self, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
        if self.decoder.task.gives_final_boxes or (self.setup.picks_rows and self.setup.function):
            return matched_rows(self.decoder, reference, candidate)
        return reference, candidate

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> ImageDetections:
        if not self.setup.function:
            tables, extra = self.decoder.tables(self.setup.chosen(reference))
            formats.refuse_angles(tables, self.decoder.task, extra)
        on_input = self.decoder.select(rows := self.decoder.candidates(reference))
        expected = self._objects(on_input, reference, sample)
        given = expected if candidate is reference else self._objects(self.decoder.detect(candidate), candidate, sample)
        truth = self._truth(sample, on_input.classes)
        turned = self._turned(sample, truth.found) if truth else None
        return ImageDetections(expected, given, truth, on_input, self._filling(rows, reference), turned)

    def _filling(self, rows: Detections, outputs: Arrays) -> int | None:
        values = [value for value in self.setup.chosen(outputs).values() if value.ndim == 3]
        if not values or (rows.classes or 0) < 2:
            return None
        counts = np.bincount(rows.labels[rows.scores >= 0.5], minlength=1)
        is_filled = counts.max() > max(MANY, *(side * 3 / 4 for value in values for side in value.shape))
        return int(counts.argmax()) if is_filled else None

    def _turned(self, sample: Sample, truth: Detections) -> Detections | None:
        if not (turn := self.setup.other_turn(sample)):
            return None
        assert self.setup.labels is not None
        sides = np.array([sample.geometry.width, sample.geometry.height] * 2)
        drawn_on = sides[::-1] if turn > 4 and self.setup.labels["format"] != "yolo" else sides
        return replace(truth, boxes=turned_boxes(truth.boxes / drawn_on, turn) * sides)

    def _record_fit(self, sure: Detections, truth: Detections, turned: Detections | None) -> None:
        overlaps = iou(truth.boxes, sure.boxes)
        for label, row in zip(truth.labels.tolist(), overlaps >= 0.5, strict=True):
            self.confusions.update((label, answer) for answer in sure.labels[row][:1].tolist())
        if turned:
            self.turns.add(*((each >= 0.5).any(axis=1).sum() for each in (overlaps, iou(turned.boxes, sure.boxes))))

    def measure_decoded(self, sample: Sample, reference: Arrays, results: Arrays) -> ImageDetections:
        if self.decoder.extra_name:
            return super().measure_decoded(sample, reference, results)
        return self.measure(sample, reference, results)

    def _objects(self, on_input: Detections, outputs: Arrays, sample: Sample) -> Objects:
        found = self.decoder.on_source(on_input, outputs, sample.geometry)
        return Objects(found, self.shapes(found))

    def _truth(self, sample: Sample, classes: int | None) -> Objects | None:
        if self.setup.truth(sample) is None:
            return None
        truth = labelled_boxes(sample)
        if len(truth.found) and classes:
            self.setup.check_class(sample, int(truth.found.labels.max()), classes)
        return Objects(truth.found, self.true_shapes(sample), truth.crowd)

    def record(self, measured: ImageDetections) -> None:
        self.tally.add(measured.truth, measured.reference, measured.candidate, self.by_sample.place)
        self._plausibility.add(measured.on_input)
        self.class_count = measured.on_input.classes
        sure = self.shown(measured)
        self._filled_by[measured.filling] += 1
        if measured.truth:
            self._record_fit(sure["float"], measured.truth.found, measured.turned)
        self._found_in.update(set(sure["float"].labels.tolist()))
        self._sure.update({side: len(found) for side, found in sure.items()})
        for levels, objects in ((self._levels, measured.candidate), (self._float_levels, measured.reference)):
            if len(levels) < MANY:
                levels.update(objects.found.scores.tolist())

    def metrics(self) -> dict[str, float]:
        found = self.tally.scores(self.setup.task.metrics[0].name)
        found |= self.tally.scores("map", BOXES) | self.tally.scores("map50", BOXES, loosest=True)
        agreement = None if self.unscored() else self.tally.mean("agreement")
        found |= {} if agreement is None else {"agreement": agreement}
        for prefix, point in self._operating_points().items():
            for name, (above, below) in point.ratios().items():
                found[prefix + name] = round(float(100 * above.sum() / max(below.sum(), 1)), 2)
            found[f"{prefix}threshold"] = point.threshold
        return found

    def _operating_points(self) -> dict[str, OperatingPoint]:
        """By the prefix of their metrics."""
        sides, lowest = (
            {"": self.tally.matches("artifact"), "float_": self.tally.matches("float")},
            self.decoder.task.score_threshold,
        )
        points = {prefix: operating_point(classes, len(self.tally.places), lowest) for prefix, classes in sides.items()}
        return {prefix: point for prefix, point in points.items() if point}

    def finish(self) -> None:
        self.tally.note(self.by_sample, "map", BOXES)
        self.tally.note(self.by_sample, "map50", BOXES, loosest=True)
        for name in (self.setup.task.metrics[0].name, "agreement"):
            self.tally.note(self.by_sample, name)
        for prefix, point in self._operating_points().items():
            for name, (above, below) in point.ratios().items():
                self.by_sample.set(
                    prefix + name, "ratio", [np.column_stack([self.tally.places, 100 * above, below]).tolist()]
                )

    def float_score(self) -> float | None:
        return self.tally.mean("float")

    def resampled_float(self) -> np.ndarray:
        return self.tally.resampled("float")

    def margin(self) -> float | None:
        return self.tally.margin() if self.tally.truth.counts or not self.unscored() else None

    def classes(self) -> list[dict[str, Any]]:
        return self.tally.classes(self.setup) if self.tally.truth.counts or not self.unscored() else []

    def loss(self, measured: ImageDetections) -> float:
        """The confidence that the two do not share: objects lost, gained, moved or weakened."""
        expected, given = measured.reference, measured.candidate
        alike = self.similarity(expected, given) * (expected.found.labels[:, None] == given.found.labels)
        pairs = (expected.found.scores, given.found.scores, alike), (given.found.scores, expected.found.scores, alike.T)
        return sum(
            float((own - (table * other).max(axis=1, initial=0))[own >= self.confident].clip(0).sum())
            for own, other, table in pairs
        )

    def similarity(self, first: Objects, second: Objects) -> np.ndarray:
        """From 0 to 1, of each object with each."""
        return iou(first.found.boxes, second.found.boxes) >= 0.5

    def example(self, sample: Sample, measured: ImageDetections) -> dict[str, Any]:
        expected, given = self.shown(measured).values()
        sides = {"float": self._drawn(sample, expected, given), "artifact": self._drawn(sample, given, expected)}
        return {"boxes": sides} | ({"truth": self._true_boxes(sample, measured.truth)} if measured.truth else {})

    def _true_boxes(self, sample: Sample, truth: Objects) -> list[dict[str, Any]]:
        scored = truth.found[np.asarray(truth.crowd) == 0]
        return [{key: each[key] for key in ("box", "class")} for each in self._drawn(sample, scored, scored)]

    def shown(self, measured: ImageDetections) -> dict[str, Detections]:
        sides = {"float": measured.reference.found, "artifact": measured.candidate.found}
        return {side: found[found.scores >= self.confident] for side, found in sides.items()}

    def _drawn(self, sample: Sample, found: Detections, others: Detections) -> list[dict[str, Any]]:
        boxes = np.asarray(sample.geometry.to_input(found.boxes), np.float64).round(1).tolist()
        same = (iou(found.boxes, others.boxes) >= 0.5) & (found.labels[:, None] == others.labels)
        name = self.setup.class_name
        return [
            {"box": box, "class": name(label), "index": label, "score": round(score, 2), "shared": any(shared)}
            for box, label, score, shared in zip(boxes, found.labels.tolist(), found.scores.tolist(), same, strict=True)
        ]

    def collapse(self) -> str | None:
        expected, given = self.tally.reference.counts.total(), self.tally.candidate.counts.total()
        if expected and not given:
            return "no detections"
        # As when probabilities share one 8-bit scale with pixels.
        if len(self._levels) <= FEW and min(len(self._float_levels), given) >= MANY:
            return "every detection scores " + " or ".join(f"{level:.3g}" for level in sorted(self._levels))
        if (
            expected >= MANY
            and not self.unscored()
            and (agreement := self.tally.mean("agreement")) is not None
            and agreement <= 5
        ):
            return f"an agreement of only {agreement:g} with float"
        return None if self.unscored() else self._partial_collapse()

    def _partial_collapse(self) -> str | None:
        """What a mean of average precisions hides: it ignores the scale of scores, and averages over the classes."""
        fewer, more = sorted((self._sure["float"], self._sure["artifact"]))
        if more >= MANY and more > OTHER_SCALE * fewer + MANY / 2:
            return f"{self._sure['artifact']} confident detections, where float has {self._sure['float']}"
        lost = [label for label, each in self.tally.by_class("agreement").items() if each.by_threshold.max() <= 5]
        if missed := self.missed_class(dict(sorted(self._found_in.items())), lambda label: label in lost):
            return missed
        if self.decoder.extra_name:
            of_boxes = self.tally.mean("agreement", Overlap(thresholds=(0.5,))) or 0
            if self._sure["float"] >= MANY and of_boxes < (self.tally.mean("agreement") or 0) / 2:
                return f"its boxes have an agreement of only {of_boxes:g} with float's"
        return None

    def fault(self) -> str | None:
        """How the float model's results are implausible."""
        return self._plausibility.fault()

    def unscored(self) -> str | None:
        fault = self.fault()
        if fault is None and not self.tally.reference.counts:
            return "The float model detects nothing but in the padding. Check `preprocess` and `task`."
        return fault if fault and (self.tally.mean("float", loosest=True) or 0) < PROOF_OF_DECODING else None

    def doubts(self) -> list[Doubt]:
        found = super().doubts()
        truth, named = self.tally.truth.counts, self.tally.reference.counts
        unseen = sum(count for label, count in truth.items() if label not in named)
        if self.class_count is None and named and unseen > truth.total() / 2:
            message = "Most labelled boxes are of classes that the model never names: they may be out of its range."
            found.append(Doubt("unnamed_classes", message))
        for label in (label for label, _ in self._filled_by.most_common(1) if label is not None):
            message = (
                f"The float model finds {self.setup.class_name(label)!r} in most rows of most images, so that class "
                f"is no object. Set `task.background: {'last' if label else 'first'}`."
            )
            found.append(Doubt("background", message, voids=True))
        return found

    def float_failure(self) -> str | None:
        return self.failure_in(self.loosest_title, self.tally.mean("float", loosest=True), sum(self.tally.labelled))


def labelled_boxes(sample: Sample) -> Objects:
    rows = np.array(sample.entry["boxes"], np.float64).reshape(-1, 6)
    return Objects(
        Detections(rows[:, :4], np.ones(len(rows)), rows[:, 4].astype(int)), crowd=rows[:, 5].astype(np.uint8)
    )


def matched_rows(decoder: Decoder, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
    """The float model's confident rows, each beside the candidate's row for the same object.

    A TopK orders rows by score, so the least change of a score swaps them, and the last rows are arbitrary.
    """
    expected, given = _rows(decoder, reference), _rows(decoder, candidate)
    confident = max(1, int((expected.scores >= decoder.task.confident_threshold).sum()))
    rows = np.argsort(-expected.scores, kind="stable")[: min(confident, decoder.task.max_detections)]
    partners = pair_up(expected[rows], given)
    if decoder.format == "detr":
        names = [name for name, value in decoder.decoding.chosen(reference).items() if value.ndim == 3]
        return {n: reference[n][0, rows] for n in names}, {n: candidate[n][0, partners] for n in names}
    # A row with no partner is compared with zeros, which the index -1 finds at the end.
    boxes, scores = np.vstack([given.boxes, np.zeros(4)]), np.append(given.scores, 0)
    return (
        {"boxes": expected.boxes[rows], "scores": expected.scores[rows]},
        {"boxes": boxes[partners], "scores": scores[partners]},
    )


def _rows(decoder: Decoder, outputs: Arrays) -> Detections:
    with np.errstate(all="ignore"):
        if decoder.format == "detr":
            return formats.best_class(
                decoder.task, *formats.detr_queries(decoder.decoding.chosen(outputs), decoder.task)
            )
        return decoder.rows(outputs)


SCORER = DetectionScorer
