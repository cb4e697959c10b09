"""Task `image`: PSNR and SSIM of the artifact's picture against the float model's."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import Doubt
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.margins import Mean
from stages.lib.scoring.pictures import as_picture, thumbnail
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.image.results import scaled_picture
from stages.tasks.image.settings import ImageTask

MAX_PSNR_DB = 100.0
SSIM_WINDOW = 11
SSIM_SIGMA = 1.5
DIFFERENCE_GAIN = 8


def psnr(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Of pictures in 0-1."""
    error = float(np.square(reference - candidate).mean(dtype=np.float64))
    return min(MAX_PSNR_DB, -10 * math.log10(error)) if error else MAX_PSNR_DB


def ssim(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Wang et al. 2004, of (H, W, C) pictures in 0-1: a Gaussian window wherever it fits, averaged over channels."""
    height, width = reference.shape[:2]
    margin = (min(SSIM_WINDOW, height, width) - 1) // 2

    def mean(plane: np.ndarray) -> np.ndarray:
        blurred = cv2.GaussianBlur(plane, (2 * margin + 1, 2 * margin + 1), SSIM_SIGMA)
        return blurred[margin : height - margin, margin : width - margin]

    total = 0.0
    for channel in range(reference.shape[2]):
        # The index in terms of sum and difference needs four blurs, not five, and is exactly 1 for equal pictures.
        both = reference[..., channel] + candidate[..., channel]
        gap = reference[..., channel] - candidate[..., channel]
        level, shift = np.square(mean(both)), np.square(mean(gap))
        spread, noise = mean(both * both) - level + 2 * 0.03**2, mean(gap * gap) - shift
        level += 2 * 0.01**2
        total += float(
            ((level - shift) * (spread - noise) / ((level + shift) * (spread + noise))).mean(dtype=np.float64)
        )
    return total / reference.shape[2]


@dataclass(frozen=True)
class PicturePair:
    psnr_db: float
    ssim: float
    clipped: float
    reference: np.ndarray
    candidate: np.ndarray


class ImageScorer(Scorer[PicturePair]):
    def __init__(self, setup: Setup[ImageTask]) -> None:
        super().__init__(setup)
        self._low, self._high = map(float, setup.task.range)
        self._psnr_db = Mean()
        self._ssim = self._clipped = 0.0

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> PicturePair:
        expected, given = scaled_picture(reference, self.setup), scaled_picture(candidate, self.setup)
        if expected.shape != given.shape:
            raise UserError(f"The artifact's picture has shape {given.shape}, and the float model's {expected.shape}.")
        clipped = float((np.abs(expected[::4, ::4] - 0.5) > 0.6).mean())
        expected, given = np.clip(expected, 0, 1), np.clip(given, 0, 1)
        return PicturePair(psnr(expected, given), ssim(expected, given), clipped, expected, given)

    def record(self, measured: PicturePair) -> None:
        self._psnr_db.add(measured.psnr_db)
        self._ssim += measured.ssim
        self._clipped += measured.clipped
        self.by_sample.add("psnr_db", measured.psnr_db, 1)
        self.by_sample.add("ssim", measured.ssim, 1)

    def metrics(self) -> dict[str, float]:
        return {"psnr_db": round(self._psnr_db.value, 2), "ssim": round(self._ssim / self._psnr_db.count, 4)}

    def margin(self) -> float | None:
        return self._psnr_db.margin()

    def loss(self, measured: PicturePair) -> float:
        return -measured.psnr_db

    def example(self, sample: Sample, measured: PicturePair) -> dict[str, Any]:
        difference = np.abs(measured.reference - measured.candidate) * DIFFERENCE_GAIN
        pictures = {
            "float": measured.reference,
            "artifact": measured.candidate,
            f"difference x{DIFFERENCE_GAIN}": difference,
        }
        return {
            "psnr_db": round(measured.psnr_db, 2),
            "pictures": {name: thumbnail(as_picture(each * 255, self.setup.color)) for name, each in pictures.items()},
        }

    def doubts(self) -> list[Doubt]:
        share = self._clipped / self._psnr_db.count
        if share < 0.2:
            return []
        message = (
            f"{share:.0%} of the float model's values lie well outside `task.range` [{self._low:g}, {self._high:g}]. "
            "They are clipped, which flatters PSNR and SSIM: set the range that the model writes."
        )
        return [Doubt("clipped", message, voids=True)]


SCORER = ImageScorer
