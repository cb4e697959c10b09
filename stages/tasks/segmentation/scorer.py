"""Task `segmentation`: the mean IoU of the classes, against labels and against the float model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from stages.lib.labels.mask_file import read_masks
from stages.lib.samples.decode import turned
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.maps import picture_in
from stages.lib.scoring.margins import RESAMPLINGS, Bootstrap, resampled_margin
from stages.lib.scoring.pictures import painted
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.segmentation.results import ClassMap, class_map
from stages.tasks.segmentation.settings import SegmentationTask

CLASSES_NAMED = 5
NAMES = {"agreement": "agreement", "float": "float_miou", "artifact": "miou"}


@dataclass(frozen=True)
class Maps:
    reference: ClassMap
    candidate: ClassMap
    counts: dict[str, np.ndarray]
    """For `agreement`, and with labels for `float` and `artifact`: see `pixel_counts`."""
    fits: tuple[float, float] | None
    """For `Turns`."""


def pixel_counts(truth: np.ndarray, found: np.ndarray) -> np.ndarray:
    """For each class, its pixels in the truth, in what was found, and in both. `truth` holds each class plus one."""
    rows, columns = int(truth.max()) + 1, int(found.max()) + 1
    # OpenCV counts 8-bit values several times faster.
    maps: list[np.ndarray] = [
        each.astype(np.uint8 if max(rows, columns) <= 256 else np.uint16, copy=False) for each in (truth, found)
    ]
    pairs = cv2.calcHist(maps, [0, 1], None, [rows, columns], [0, rows, 0, columns]).reshape(rows, columns)
    table = np.zeros((max(rows - 1, columns),) * 2)
    table[: rows - 1, :columns] = pairs[1:]
    return np.column_stack([table.sum(axis=1), table.sum(axis=0), table.diagonal()])


class IouSums:
    """The counts of all the images, and of each resampling of them."""

    def __init__(self) -> None:
        self.images, self._sums = 0, np.zeros((1 + RESAMPLINGS, 2, 3))

    def add(self, counts: np.ndarray, weights: np.ndarray) -> None:
        self.images += 1
        if (more := len(counts) - self._sums.shape[1]) > 0:
            self._sums = np.pad(self._sums, [(0, 0), (0, more), (0, 0)])
        self._sums[:, : len(counts)] += np.append(1, weights)[:, None, None] * counts

    @property
    def totals(self) -> np.ndarray:
        return self._sums[0]

    def by_class(self, first: int) -> np.ndarray:
        """The IoU, and then that of each resampling. NaN for a class before `first`, or one that the truth lacks."""
        truth, found, both = self._sums.transpose(2, 0, 1)
        counted = (truth > 0) & (np.arange(truth.shape[1]) >= first)
        return np.where(counted, 100 * both / np.maximum(truth + found - both, 1), np.nan)

    def means(self, first: int) -> np.ndarray:
        table = self.by_class(first)
        with np.errstate(invalid="ignore"):
            return np.nansum(table, axis=1) / np.isfinite(table).sum(axis=1)


class SegmentationScorer(Scorer[Maps]):
    def __init__(self, setup: Setup[SegmentationTask]) -> None:
        super().__init__(setup)
        self._sums = {side: IouSums() for side in ("agreement", "float", "artifact")}
        self._bootstrap = Bootstrap()
        self._first = 0
        self._covering: Counter[int] = Counter()

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Maps:
        expected = class_map(reference, self.setup)
        given = expected if candidate is reference else class_map(candidate, self.setup)
        picture, fits = picture_in(expected.pixels.shape, self.setup.input_size, sample.geometry), None
        counts = {"agreement": pixel_counts(expected.pixels[picture] + 1, given.pixels[picture])}
        if self.setup.labels and "masks" in sample.entry:
            content = np.frombuffer(read_masks(self.setup.labels, sample.entry), np.uint8)
            truth = np.asarray(cv2.imdecode(content, cv2.IMREAD_UNCHANGED))
            if expected.classes:
                self.setup.check_class(sample, int(truth.max()) - 1, expected.classes)
            counts["float"] = pixel_counts(truth, found := expected.on_source(sample.geometry))
            if turn := self.setup.other_turn(sample):
                other = cv2.resize(turned(truth, turn), truth.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
                fits = counts["float"][1:, 2].sum(), pixel_counts(other, found)[1:, 2].sum()
            counts["artifact"] = (
                counts["float"] if given is expected else pixel_counts(truth, given.on_source(sample.geometry))
            )
        return Maps(expected, given, counts, fits)

    def record(self, measured: Maps) -> None:
        weights = self._bootstrap.weights(1)
        for side, counts in measured.counts.items():
            self._sums[side].add(counts, weights)
            for index, (truth, found, both) in enumerate(counts.tolist()):
                if truth + found and index >= measured.reference.is_probability:
                    self.by_sample.add(NAMES[side], 100 * both, truth + found - both, truth, part=index)
        if measured.fits:
            self.turns.add(*measured.fits)
        areas = measured.counts["agreement"][:, 0]
        self._covering.update(np.flatnonzero(areas >= 0.01 * areas.sum()).tolist())
        self.class_count, self._first = measured.reference.classes, int(measured.reference.is_probability)

    def _means(self, side: str) -> np.ndarray:
        return self._sums[side].means(self._first)

    def metrics(self) -> dict[str, float]:
        sides = {"miou": "artifact", "float_miou": "float"} | ({} if self.unscored() else {"agreement": "agreement"})
        means = {name: float(self._means(side)[0]) for name, side in sides.items()}
        return {name: round(mean, 2) for name, mean in means.items() if np.isfinite(mean)}

    def resampled_float(self) -> np.ndarray:
        return self._means("float")[1:]

    def margin(self) -> float | None:
        if "miou" in (measured := self.metrics()):
            return resampled_margin((self._means("float") - self._means("artifact"))[1:], self._sums["float"].images)
        return resampled_margin(self._means("agreement")[1:], self._sums["agreement"].images) if measured else None

    def classes(self) -> list[dict[str, Any]]:
        labelled = self._sums["float"].images > 0
        own = self._sums["artifact" if labelled else "agreement"].by_class(self._first)[0]
        of_float = self._sums["float"].by_class(self._first)[0] if labelled else np.full(len(own), 100.0)
        return [
            {"class": self.setup.class_name(index), "ap": round(iou, 2), "float_ap": round(float_iou, 2), "boxes": None}
            for index, (iou, float_iou) in enumerate(zip(own.tolist(), of_float.tolist(), strict=False))
            if np.isfinite(iou)
        ]

    def classes_note(self) -> str:
        labelled = self._sums["float"].images > 0
        return "IoU." if labelled else "IoU, with the float model's classes as the truth."

    def loss(self, measured: Maps) -> float:
        truth, _, both = measured.counts["agreement"].sum(axis=0)
        return float(1 - both / truth)

    def example(self, sample: Sample, measured: Maps) -> dict[str, Any]:
        sides = {"float": measured.reference.pixels, "artifact": measured.candidate.pixels}
        areas = measured.counts["agreement"][:, :2].sum(axis=1)
        largest = [index for index in np.argsort(-areas, kind="stable").tolist() if index and areas[index]]
        return {
            "masks": {side: painted(pixels) for side, pixels in sides.items()},
            "legend": [
                {"class": self.setup.class_name(index), "index": index - 1} for index in largest[:CLASSES_NAMED]
            ],
            "facts": [f"{self.loss(measured):.1%} of the pixels differ"],
        }

    def collapse(self) -> str | None:
        expected, given, both = self._sums["agreement"].totals.T
        if np.count_nonzero(given) == 1 and expected.max() < 0.99 * expected.sum():
            return "the same class for every pixel"
        if both.sum() <= 0.05 * expected.sum():
            return f"float's class on only {both.sum() / expected.sum():.1%} of the pixels"
        return self.missed_class(self._covering, lambda index: both[index] <= 0.05 * expected[index])

    def unscored(self) -> str | None:
        if len(present := np.flatnonzero(self._sums["agreement"].totals[:, 0])) > 1:
            return None
        name = self.setup.class_name(int(present[0]))
        return f"The float model answers {name!r} for every pixel of every image. Check `preprocess` and `task`."

    def float_failure(self) -> str | None:
        """A model that sees nothing still gets most of the background right, so that class is left out."""
        sums = self._sums["float"]
        return self.failure_in("mIoU (without class 0)", sums.means(1)[0], sums.images)


SCORER = SegmentationScorer
