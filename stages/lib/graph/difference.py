"""Measures how much one tensor differs from another, over any number of samples."""

import math
from dataclasses import dataclass

import numpy as np

from stages.lib.declare.errors import UserError

MAX_DB = 120.0
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Difference:
    """Every figure is finite: identical tensors give MAX_DB, and a NaN or infinity that float lacks gives -MAX_DB."""

    signal: float = 0.0
    noise: float = 0.0
    product: float = 0.0
    candidate_energy: float = 0.0
    max_abs_diff: float = 0.0
    broken: bool = False

    def add(self, reference: np.ndarray, candidate: np.ndarray) -> "Difference":
        if reference.shape != candidate.shape:
            raise ValueError(f"cannot compare the shapes {reference.shape} and {candidate.shape}")
        expected, actual = reference.astype(np.float64).ravel(), candidate.astype(np.float64).ravel()
        signal, energy = _dot(expected, expected), _dot(actual, actual)
        if not math.isfinite(signal + energy):
            finite = np.isfinite(expected)
            self.broken |= not np.isfinite(actual[finite]).all()
            finite &= np.isfinite(actual)
            expected, actual = (np.clip(values[finite], -_LARGEST, _LARGEST) for values in (expected, actual))
            signal, energy = _dot(expected, expected), _dot(actual, actual)
        product = _dot(expected, actual)
        actual -= expected
        largest = float(max(actual.max(initial=0), -actual.min(initial=0)))
        return self.merge(Difference(signal, _dot(actual, actual), product, energy, largest))

    def merge(self, other: "Difference") -> "Difference":
        self.signal += other.signal
        self.noise += other.noise
        self.product += other.product
        self.candidate_energy += other.candidate_energy
        self.max_abs_diff = max(self.max_abs_diff, other.max_abs_diff)
        self.broken |= other.broken
        return self

    @property
    def sqnr_db(self) -> float:
        if self.broken or (self.noise and not self.signal):
            return -MAX_DB
        if not self.noise:
            return MAX_DB
        return max(-MAX_DB, min(MAX_DB, 10 * (math.log10(self.signal) - math.log10(self.noise))))

    @property
    def cosine(self) -> float:
        if self.broken or not (self.signal and self.candidate_energy):
            return float(not self.broken and not self.noise)
        return max(-1.0, min(1.0, self.product / math.sqrt(self.signal) / math.sqrt(self.candidate_energy)))


def padded_alike(name: str, reference: np.ndarray, candidate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the number of rows depends on the data, as after an NMS, a row that one side lacks counts as zeros."""
    if reference.shape == candidate.shape:
        return reference, candidate
    if reference.ndim != candidate.ndim or (np.array(reference.shape) != candidate.shape).sum() > 1:
        raise UserError(
            f"The artifact's output {name} has shape {list(candidate.shape)}, "
            f"and the float model's has {list(reference.shape)}."
        )
    shape = np.maximum(reference.shape, candidate.shape)
    first, second = (np.pad(x, [(0, gap) for gap in shape - x.shape]) for x in (reference, candidate))
    return first, second


def _dot(left: np.ndarray, right: np.ndarray) -> float:
    # Not BLAS, whose sums depend on its thread count.
    return float(np.einsum("i,i", left, right))
