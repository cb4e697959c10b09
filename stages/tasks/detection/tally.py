"""The objects of the labels, the float model and the artifact, and the average precisions between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.margins import Bootstrap, resampled_margin
from stages.tasks.detection.average_precision import (
    BoxStore,
    Overlap,
    Precision,
    Shape,
    average_precision,
    resampled_means,
)
from stages.tasks.detection.boxes import Detections

Side = Literal["artifact", "float", "agreement"]
"""The artifact against the labels, float against the labels, or the artifact against float."""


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
        self._best_score = 0.0
        self._tables: dict[tuple[Side, Overlap], dict[int, Precision]] = {}

    def add(self, truth: Objects | None, reference: Objects, candidate: Objects, same_image: bool = False) -> None:
        if not same_image:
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
            is_headline = key[1] == usual and (side == "agreement") != bool(self.truth.counts)
            labels = sorted((self.reference if side == "agreement" else self.truth).counts)
            found = {label: self._precision(label, *key, is_headline) for label in labels}
            self._tables[key] = {label: precision for label, precision in found.items() if precision}
        return self._tables[key]

    def _precision(self, label: int, side: Side, overlap: Overlap, keep: bool) -> Precision | None:
        found = (self.reference if side == "float" else self.candidate).of_class(label)
        if side != "agreement":
            labelled = np.array(self.labelled)[found.table["image"]]
            return average_precision(self.truth.of_class(label), found.where(labelled), overlap, keep)
        # A model that is never sure is compared on what it is surest of.
        least = self._confident if self._best_score >= self._confident else self._best_score / 2
        expected = self.reference.of_class(label)
        return average_precision(expected.where(expected.table["score"] >= least), found, overlap, keep)

    def mean(self, side: Side, overlap: Overlap | None = None, *, loosest: bool = False) -> float | None:
        """Over the classes and the thresholds, or at the loosest threshold alone."""
        table = [each.by_threshold[: 1 if loosest else None] for each in self.by_class(side, overlap).values()]
        return round(float(np.mean(table)), 2) if table else None

    def scores(self, name: str, overlap: Overlap | None = None, *, loosest: bool = False) -> dict[str, float]:
        """A metric and its float twin, or nothing if there are no labels."""
        own, of_float = self.mean("artifact", overlap, loosest=loosest), self.mean("float", overlap, loosest=loosest)
        return {} if own is None or of_float is None else {name: own, f"float_{name}": of_float}

    def margin(self) -> float | None:
        weights = Bootstrap().weights(len(self.labelled))

        def resampled(side: Side) -> np.ndarray:
            classes = [each.matches for each in self.by_class(side).values() if each.matches]
            return resampled_means(classes, weights) if classes else np.array([np.nan])

        if self.truth.counts:
            return resampled_margin(resampled("float") - resampled("artifact"), sum(self.labelled))
        return resampled_margin(resampled("agreement"), len(self.labelled))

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
