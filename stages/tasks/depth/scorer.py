"""Task `depth`: the relative error against labels, and the share of pixels that stay close to the float model's.

Relative depth is first aligned to each image's labels by least squares, as in MiDaS (Ranftl et al., 2020).
"""

import zlib
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import Doubt
from stages.lib.labels.mask_file import read_masks
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.maps import picture_in
from stages.lib.scoring.margins import Sums, resampled_margin
from stages.lib.scoring.pictures import thumbnail
from stages.lib.scoring.scorer import Scorer, Setup
from stages.lib.step.arrays import read_array
from stages.tasks.depth.results import depth_map, on_source
from stages.tasks.depth.settings import DepthTask

CLOSE, DELTA = 0.05, 1.25
SCALES = ("metric", "relative", "inverse")
MOST_PIXELS = 1 << 16
# The float model's map is taken for relative depth if it is this many times further from the labels than once aligned,
# and most of its pixels are wrong as they are.
FAR_BETTER = 2
ABS_REL, DELTA1, IMAGES = range(3)


@dataclass(frozen=True)
class Depths:
    reference: np.ndarray
    candidate: np.ndarray
    figures: dict[tuple[str, str], list[float]]
    """By side and scale: `ABS_REL`, `DELTA1` and a 1."""
    close: float
    flat_share: float
    """The share of float's pixels that one value would be close to."""


def aligned(values: np.ndarray, truth: np.ndarray, scale: str) -> np.ndarray:
    """Distances. A map that runs the wrong way gets the factor 0."""
    if scale == "metric":
        return values
    target, centred = 1 / truth if scale == "inverse" else truth, values - values.mean()
    fitted = target.mean() + centred * max(centred @ target / (centred @ centred or 1), 0)
    fitted = fitted.clip(target.min() / 2, None)
    return 1 / fitted if scale == "inverse" else fitted


def errors(values: np.ndarray, truth: np.ndarray) -> list[float]:
    ratios = values / truth
    return [100 * np.abs(ratios - 1).mean(), 100 * ((ratios < DELTA) & (ratios > 1 / DELTA)).mean(), 1]


def _share_close(expected: np.ndarray, given: np.ndarray | np.floating) -> float:
    """Inverse depth is 0 for the sky, where no error is a small share. So a twentieth of the mean is the least base."""
    sizes = np.abs(expected)
    return float((np.abs(given - expected) <= CLOSE * np.maximum(sizes, CLOSE * sizes.mean())).mean())


class DepthScorer(Scorer[Depths]):
    usual_causes = "Check `preprocess`, `task.scale` and `task.label_units`."

    def __init__(self, setup: Setup[DepthTask]) -> None:
        super().__init__(setup)
        self._stated = setup.task.scale
        self._sums = {(side, scale): Sums(3) for side in ("float", "artifact", "flat") for scale in SCALES}
        self._close = Sums(3)
        self._figures: list[dict[tuple[str, str], list[float]]] = []

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Depths:
        expected, given = depth_map(reference, self.setup), depth_map(candidate, self.setup)
        if expected.shape != given.shape:
            raise UserError(f"The artifact's map has shape {given.shape}, and the float model's {expected.shape}.")
        shown = picture_in(expected.shape, self.setup.input_size, sample.geometry)
        has_labels = self.setup.truth(sample) is not None
        figures = self._against_labels(sample, {"float": expected, "artifact": given}) if has_labels else {}
        close, flat = (_share_close(expected[shown], each) for each in (given[shown], np.median(expected[shown])))
        return Depths(expected, given, figures, close, flat)

    def _against_labels(self, sample: Sample, maps: dict[str, np.ndarray]) -> dict[tuple[str, str], list[float]]:
        assert self.setup.labels is not None
        size, found = (sample.geometry.width, sample.geometry.height), {}
        stored = read_array(zlib.decompress(read_masks(self.setup.labels, sample.entry)))
        whole = cv2.resize(stored, size, interpolation=cv2.INTER_NEAREST_EXACT)
        for side, plane in (maps | {"flat": np.zeros_like(maps["float"])}).items():
            values, (left, top, right, bottom) = on_source(plane, sample.geometry, self.setup)
            truth = whole[top:bottom, left:right]
            values, truth = (each[truth > 0].astype(np.float64) for each in (values, truth))
            values, truth = (each[:: len(truth) // MOST_PIXELS * 2 + 1] for each in (values, truth))
            for scale in ([self._stated] if self._stated else SCALES) if len(truth) > 1 else ():
                found[side, scale] = errors(aligned(values, truth, scale), truth)
        return found

    def record(self, measured: Depths) -> None:
        self._close.add([100 * measured.close, 100 * measured.flat_share, 1])
        for key, figures in measured.figures.items():
            self._sums[key].add(figures)
        self.by_sample.add("agreement", 100 * measured.close, 1)
        self._figures.append(measured.figures)

    def finish(self) -> None:
        """The scale is known only now."""
        for prefix, side in (("", "artifact"), ("float_", "float")):
            found = {place: each[side, self._scale] for place, each in enumerate(self._figures) if each}
            for name, figure in (("abs_rel", ABS_REL), ("delta1", DELTA1)):
                rows = [
                    [place, round(float(np.nan_to_num(each[figure], posinf=1e9)), 5), 1]
                    for place, each in found.items()
                ]
                self.by_sample.set(prefix + name, "ratio", [rows])

    def _means(self, side: str, figure: int, scale: str | None = None) -> np.ndarray:
        return self._sums[side, scale or self._scale].ratios(figure, IMAGES)

    @property
    def _scale(self) -> str:
        if self._stated or not self._sums["float", "metric"].count:
            return self._stated or "metric"
        error = {scale: self._means("float", ABS_REL, scale)[0] for scale in SCALES}
        best = min(SCALES[1:], key=error.__getitem__)
        is_wrong = self._means("float", DELTA1, "metric")[0] < 50
        return best if is_wrong and error["metric"] > FAR_BETTER * error[best] else "metric"

    @property
    def _labelled(self) -> int:
        return self._sums["float", self._scale].count

    def metrics(self) -> dict[str, float]:
        found = {
            prefix + name: self._means(side, figure)[0]
            for name, figure in (("abs_rel", ABS_REL), ("delta1", DELTA1))
            for prefix, side in (("", "artifact"), ("float_", "float"))
        } | ({} if self.unscored() else {"agreement": self._close.ratios(0, IMAGES)[0]})
        return {name: round(float(min(value, 1e9)), 2) for name, value in found.items() if np.isfinite(value)}

    def resampled_float(self) -> np.ndarray:
        return self._means("float", DELTA1)[1:]

    def margin(self) -> float | None:
        if self._labelled:
            return resampled_margin(
                (self._means("artifact", ABS_REL) - self._means("float", ABS_REL))[1:], self._labelled
            )
        return None if self.unscored() else resampled_margin(self._close.ratios(0, IMAGES)[1:], self._close.count)

    def loss(self, measured: Depths) -> float:
        return 1 - measured.close

    def example(self, sample: Sample, measured: Depths) -> dict[str, Any]:
        low, high = np.quantile(measured.reference, [0.01, 0.99])
        sides = {"float": measured.reference, "artifact": measured.candidate}
        shares = {side: (plane - low) / (high - low or 1) for side, plane in sides.items()}
        shares["error, up to 20%"] = 5 * np.abs(np.subtract(*sides.values())) / (np.abs(measured.reference) + 1e-9)
        pictures = {
            name: thumbnail(cv2.applyColorMap((255 * each.clip(0, 1)).astype(np.uint8), cv2.COLORMAP_MAGMA))
            for name, each in shares.items()
        }
        facts = [f"{1 - measured.close:.1%} of the pixels are over 5% from float"]
        return {"pictures": pictures, "facts": facts, "note": "Both maps are on one scale, with high values bright."}

    def collapse(self) -> str | None:
        agreement = self._close.ratios(0, IMAGES)[0]
        return f"only {agreement:.1f}% of the pixels are within 5% of float" if agreement <= 5 else None

    def unscored(self) -> str | None:
        if self._close.ratios(1, IMAGES)[0] < 98:
            return None
        return "The float model's maps are flat, so one that sees nothing would agree. Check `preprocess` and `task`."

    def doubts(self) -> list[Doubt]:
        if self.setup.labels and not self._labelled:
            return [Doubt("left_out", f"{self.setup.labels['path']} has no distance above 0 to score on.", voids=True)]
        if not self._labelled or self._scale == "metric":
            return []
        if self._means("float", ABS_REL)[0] > 0.9 * self._means("flat", ABS_REL)[0]:
            message = (
                "Once it is aligned, the float model's map fits the labels no better than one distance for each image. "
                "Check `preprocess`, `task.scale` and the labels."
            )
            return [Doubt("misfit", message, voids=True)]
        message = (
            f"The float model's map fits the labels only once it is aligned, so it is scored as `task.scale: "
            f"{self._scale}`. Set that if it is right. If the model gives distances, check `task.label_units`."
        )
        return [] if self._stated else [Doubt("aligned", message)]

    def likely_settings(self) -> dict[str, Any]:
        return {"scale": self._scale}

    def float_failure(self) -> str | None:
        return self.failure_in("delta1", self.float_score(), self._labelled)


SCORER = DepthScorer
