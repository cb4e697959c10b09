"""COCO average precision of boxes, masks and keypoints, by faster-coco-eval.

The library wants a dict for every object, about a kilobyte. So the objects wait in temporary files until all the images
have been seen, and it is handed one class of a few images at a time, without the detections that nothing could match.
Its matches are kept, so that the images can be resampled for a margin without matching them again.
"""

import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as coco_masks

from stages.lib.labels.common import CROWD, DIFFICULT
from stages.lib.scoring.by_sample import BySample
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.margins import Bootstrap, resampled_margin
from stages.tasks.detection.boxes import Detections, corner_and_size, iou

ROW = np.dtype([("image", "i4"), ("label", "i4"), ("box", "f4", 4), ("score", "f4"), ("crowd", "u1"), ("shape", "i8")])
ROWS_A_READ = 1 << 16
RESAMPLINGS_AT_ONCE = 25
IMAGES_AT_ONCE = 100
THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10))
RECALLS = np.linspace(0, 1, 101)

Shape = dict[str, Any]
"""What COCO's annotation of an object has beyond its box: `segmentation`, or `keypoints` and `area`."""
Side = Literal["artifact", "float", "agreement"]
"""The artifact against the labels, float against the labels, or the artifact against float."""


@dataclass(frozen=True)
class Rows:
    """Some of a store's objects."""

    table: np.ndarray
    shapes: IO[bytes]

    def where(self, kept: np.ndarray | slice) -> "Rows":
        return Rows(self.table[kept], self.shapes)

    def spans(self, images: np.ndarray) -> list[slice]:
        """Where the objects of each of these images are."""
        starts, ends = (self.table["image"].searchsorted(images, side).tolist() for side in ("left", "right"))
        return [*map(slice, starts, ends)]

    def read_shapes(self) -> Iterator[Shape]:
        for start in self.table["shape"].tolist():
            self.shapes.seek(start)
            yield pickle.load(self.shapes)


class BoxStore:
    """The objects of many images."""

    def __init__(self) -> None:
        self._rows, self._shapes = self._temporary(), self._temporary()
        self.counts: Counter[int] = Counter()

    def _temporary(self) -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(1 << 18)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def add(
        self, image: int, found: Detections, crowd: np.ndarray | bool = False, shapes: Sequence[Shape] = ()
    ) -> None:
        rows = np.zeros(len(found), ROW)
        rows["image"], rows["label"], rows["crowd"] = image, found.labels, crowd
        rows["box"], rows["score"] = corner_and_size(found.boxes), found.scores
        for index, shape in enumerate(shapes):
            rows["shape"][index] = self._shapes.seek(0, 2)
            self._shapes.write(pickle.dumps(shape))
        self._rows.seek(0, 2)
        self._rows.write(rows.tobytes())
        self.counts.update(found.labels.tolist())

    def of_class(self, label: int) -> Rows:
        parts = (rows[rows["label"] == label] for rows in self._chunks())
        return Rows(np.concatenate([np.empty(0, ROW), *parts]), self._shapes)

    def _chunks(self) -> Iterator[np.ndarray]:
        self._rows.seek(0)
        while chunk := self._rows.read(ROWS_A_READ * ROW.itemsize):
            yield np.frombuffer(chunk, ROW)


@dataclass(frozen=True)
class Matches:
    """One class's detections, best first. Most are false at every threshold, and those have no flags."""

    images: np.ndarray
    scores: np.ndarray
    ranks: np.ndarray
    """The places of those that are true or ignored at some threshold."""
    true: np.ndarray
    """By threshold, then as in `ranks`. So is `ignored`."""
    ignored: np.ndarray
    truth_images: np.ndarray

    @classmethod
    def of(cls, found: np.ndarray, matched: np.ndarray, ignored: np.ndarray, truth_images: np.ndarray) -> "Matches":
        """`found` is a table of rows, and the flags are by threshold, then as in it."""
        order = np.argsort(-found["score"], kind="stable")
        ranks = np.flatnonzero((matched | ignored).any(axis=0)[order])
        matched, ignored = matched[:, order[ranks]], ignored[:, order[ranks]]
        return cls(found["image"][order], found["score"][order], ranks, matched & ~ignored, ignored, truth_images)

    @property
    def telling(self) -> np.ndarray:
        """The images of the detections up to the last that is not false. Later ones change no precision."""
        return self.images[: self.ranks.max(initial=-1) + 1]

    def as_part(self, places: np.ndarray, loosest: bool) -> dict[str, Any]:
        """As `stages.verdict.paired` reads it. `places` has each image's among the samples."""
        flags = {"true": self.true, "ignored": self.ignored}
        ranks = {
            key: [self.ranks[row].tolist() for row in rows[: 1 if loosest else None]] for key, rows in flags.items()
        }
        return {"found": places[self.telling].tolist(), "truths": places[self.truth_images].tolist(), **ranks}

    def by_threshold(self) -> np.ndarray:
        """COCO's AP in 0-100: the mean, over 101 recalls, of the best precision at that recall or a higher one."""
        hits = self.true.cumsum(axis=1)
        precision = hits / np.maximum(self.ranks + 1 - self.ignored.cumsum(axis=1), 1)
        rows = zip(_envelope(precision), hits / len(self.truth_images), strict=True)
        return 100 * np.mean([np.append(best, 0)[recall.searchsorted(RECALLS)] for best, recall in rows], axis=1)

    def average_precision(self, weights: np.ndarray) -> np.ndarray:
        """For each row of the images' weights; NaN where none of the class's objects is left."""
        counted = weights[:, self.telling]
        own = counted[:, None, self.ranks]
        hits, seen = own * self.true, counted.cumsum(axis=1)[:, None, self.ranks]
        if self.ignored.any():
            seen = seen - (own * self.ignored).cumsum(axis=2)
        envelope = _envelope(hits.cumsum(axis=2) / np.maximum(seen, 1))
        with np.errstate(invalid="ignore"):
            return 100 * (hits * envelope).sum(axis=2).mean(axis=1) / weights[:, self.truth_images].sum(axis=1)


def _envelope(precision: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]


def resampled_means(classes: list[Matches], weights: np.ndarray) -> np.ndarray:
    """The mean AP of the classes in each resampling. `weights` has a row for each image."""
    means = []
    for some in np.split(weights.T, range(RESAMPLINGS_AT_ONCE, weights.shape[1], RESAMPLINGS_AT_ONCE)):
        some = np.ascontiguousarray(some)
        table = np.array([matches.average_precision(some) for matches in classes])
        with np.errstate(invalid="ignore"):
            means.append(np.nansum(table, axis=0) / np.isfinite(table).sum(axis=0))
    return np.concatenate(means)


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
    matches: Matches


def average_precision(truth: Rows, found: Rows, overlap: Overlap = BOXES) -> Precision | None:
    """One class's AP, with the matches that it came from. None if there is nothing of it to find."""
    if truth.table["crowd"].all():
        return None
    truth, found = _with_difficult_repeated(truth, found), _best_of_each_image(found, overlap.most)
    images, contenders = np.unique(truth.table["image"]), _contenders(truth, found, overlap)
    flags, truths = [np.zeros((2, len(overlap.thresholds), 0), bool)], []
    for some in np.split(images, range(IMAGES_AT_ONCE, len(images), IMAGES_AT_ONCE)):
        sides = (_dataset(rows, some, overlap) for rows in (truth, found.where(contenders)))
        # The library shows an image's matches only as it pickles them. A test checks this against one whole run.
        for each in _matched(next(sides), next(sides), overlap, max(len(found.table), 1))._evalImgs_cpp:
            partners, _, scores, truth_ignored, ignored, _ = each.__getstate__()
            flags.append(np.array([partners, ignored], bool).reshape(2, len(overlap.thresholds), len(scores)))
            truths.append(truth_ignored.count(False))
    if not sum(truths):
        return None
    of_all = np.zeros((2, len(overlap.thresholds), len(found.table)), bool)
    of_all[..., contenders] = np.concatenate(flags, axis=2)
    matches = Matches.of(found.table, of_all[0], of_all[1], np.repeat(images, truths))
    return Precision(matches.by_threshold(), matches)


def _best_of_each_image(found: Rows, most: int | None) -> Rows:
    """In the order in which the library lists them: by image, and then best first."""
    found = found.where(np.lexsort((-found.table["score"], found.table["image"])))
    images = found.table["image"]
    return found.where(np.arange(len(images)) - images.searchsorted(images) < most) if most else found


def _contenders(truth: Rows, found: Rows, overlap: Overlap) -> np.ndarray:
    """Marks the detections that could match a true object. The others, which are most, are false at every threshold."""
    marked = np.isin(found.table["image"], truth.table["image"])
    if overlap.kind == "bbox":
        images = np.unique(found.table["image"][marked])
        boxes, true_boxes = found.table["box"].astype(np.float64), truth.table["box"].astype(np.float64)
        crowds = (truth.table["crowd"] == CROWD).tolist()
        for own, true in zip(found.spans(images), truth.spans(images), strict=True):
            overlaps = np.asarray(coco_masks.iou(boxes[own], true_boxes[true], crowds[true]))
            marked[own] = overlaps.max(axis=1) >= min(overlap.thresholds)
    return marked


def _with_difficult_repeated(truth: Rows, found: Rows) -> Rows:
    """COCO matches an ignored object once. VOC forgives every detection of a difficult one, so each gets a copy."""
    counts = np.ones(len(truth.table), int)
    for index in np.flatnonzero(truth.table["crowd"] == DIFFICULT):
        sides = truth.table[index : index + 1], found.table[found.table["image"] == truth.table["image"][index]]
        boxes = (np.hstack([each["box"][:, :2], each["box"][:, :2] + each["box"][:, 2:]]) for each in sides)
        counts[index] += np.count_nonzero(iou(*boxes) >= THRESHOLDS[0])
    return Rows(truth.table.repeat(counts), truth.shapes)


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
    annotations: list[dict[str, Any]] = [
        {"id": number, "image_id": image, "category_id": 1, "bbox": box, "score": score}
        # The library ignores an object whose area is out of range, and still matches it by plain IoU.
        | {"iscrowd": int(crowd == CROWD), "area": -1.0 if crowd == DIFFICULT else 1.0}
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


@dataclass(frozen=True)
class Objects:
    """One image's objects, on the source image."""

    found: Detections
    shapes: Sequence[Shape] = ()
    crowd: np.ndarray | bool = False


class Tally:
    def __init__(self, headline: Overlap, agreeing: Overlap, confident: float) -> None:
        self.headline, self.agreeing, self._confident = headline, agreeing, confident
        self.truth, self.reference, self.candidate = BoxStore(), BoxStore(), BoxStore()
        self.labelled: list[bool] = []
        self.places: list[int] = []
        """Each image's among the samples."""
        self._best_score = 0.0
        self._tables: dict[tuple[Side, Overlap], dict[int, Precision]] = {}

    def add(
        self, truth: Objects | None, reference: Objects, candidate: Objects, place: int = 0, same_image: bool = False
    ) -> None:
        if not same_image:
            self.places.append(place)
            self.labelled.append(truth is not None)
        for store, objects in ((self.truth, truth), (self.reference, reference), (self.candidate, candidate)):
            if objects is not None:
                store.add(len(self.labelled) - 1, objects.found, objects.crowd, objects.shapes)
        self._best_score = max(self._best_score, float(reference.found.scores.max(initial=0)))
        self._tables.clear()

    def by_class(self, side: Side, overlap: Overlap | None = None) -> dict[int, Precision]:
        usual = self.agreeing if side == "agreement" else self.headline
        key = side, overlap or usual
        if key not in self._tables:
            labels = sorted((self.reference if side == "agreement" else self.truth).counts)
            found = {label: self._precision(label, *key) for label in labels}
            self._tables[key] = {label: precision for label, precision in found.items() if precision}
        return self._tables[key]

    def _precision(self, label: int, side: Side, overlap: Overlap) -> Precision | None:
        found = (self.reference if side == "float" else self.candidate).of_class(label)
        if side != "agreement":
            labelled = np.array(self.labelled)[found.table["image"]]
            return average_precision(self.truth.of_class(label), found.where(labelled), overlap)
        # A model that is never sure is compared on what it is surest of.
        least = self._confident if self._best_score >= self._confident else self._best_score / 2
        expected = self.reference.of_class(label)
        return average_precision(expected.where(expected.table["score"] >= least), found, overlap)

    def mean(self, side: Side, overlap: Overlap | None = None, *, loosest: bool = False) -> float | None:
        """Over the classes and the thresholds, or at the loosest threshold alone."""
        table = [each.by_threshold[: 1 if loosest else None] for each in self.by_class(side, overlap).values()]
        return round(float(np.mean(table)), 2) if table else None

    def scores(self, name: str, overlap: Overlap | None = None, *, loosest: bool = False) -> dict[str, float]:
        """A metric and its float twin, or nothing if there are no labels."""
        own, of_float = self.mean("artifact", overlap, loosest=loosest), self.mean("float", overlap, loosest=loosest)
        return {} if own is None or of_float is None else {name: own, f"float_{name}": of_float}

    def matches(self, side: Side, overlap: Overlap | None = None) -> list[Matches]:
        return [each.matches for each in self.by_class(side, overlap).values()]

    def note(self, by_sample: BySample, name: str, overlap: Overlap | None = None, *, loosest: bool = False) -> None:
        """What `scores` gives or, under that name, the agreement."""
        sides: dict[str, Side] = (
            {name: "agreement"} if name == "agreement" else {name: "artifact", f"float_{name}": "float"}
        )
        for key, side in sides.items():
            parts = [each.as_part(np.array(self.places), loosest) for each in self.matches(side, overlap)]
            by_sample.set(key, "coco_precision", parts)

    def resampled(self, side: Side) -> np.ndarray:
        classes = self.matches(side)
        return resampled_means(classes, Bootstrap().weights(len(self.labelled))) if classes else np.array([np.nan])

    def margin(self) -> float | None:
        if self.truth.counts:
            return resampled_margin(self.resampled("float") - self.resampled("artifact"), sum(self.labelled))
        return resampled_margin(self.resampled("agreement"), len(self.labelled))

    def classes(self, decoding: Decoding) -> list[dict[str, Any]]:
        labelled = self.by_class("float")
        return [
            {
                "class": decoding.class_name(label),
                "ap": round(float(precision.by_threshold.mean()), 2),
                "float_ap": round(float(labelled[label].by_threshold.mean()), 2) if labelled else 100.0,
                "boxes": self.truth.counts[label] if labelled else None,
            }
            for label, precision in self.by_class("artifact" if labelled else "agreement").items()
        ]
