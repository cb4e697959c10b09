"""Signs, in the raw outputs, that an artifact has stopped working. An average error can hide each of them."""

import numpy as np

from stages.lib.scoring.outputs import Arrays

# Reducing by channel is slow beside the rest, and a dead channel shows at once.
CHANNEL_SAMPLES = 16
# A channel that moves less than this may fairly round to one value.
LIVELY_SPAN = 0.1
DEAD_SHARE = 0.1


class Variation:
    """Whether a model's outputs ever change, at no cost once they have."""

    def __init__(self) -> None:
        self._first: Arrays | None = None
        self.varies = False

    def add(self, outputs: Arrays) -> None:
        if self._first is None:
            self._first = outputs
        elif not self.varies:
            self.varies = any(not np.array_equal(value, self._first[name]) for name, value in outputs.items())


class CollapseWatch:
    def __init__(self, by_channel: bool) -> None:
        self._reference, self._candidate = Variation(), Variation()
        self._by_channel = by_channel
        self._bounds: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._count = self._not_finite = self.float_not_a_number = 0

    def add(self, reference: Arrays, candidate: Arrays) -> None:
        if not reference:
            return
        self._count += 1
        self._reference.add(reference)
        self._candidate.add(candidate)
        self._not_finite += any(not _finite(value) and _finite(reference[name]) for name, value in candidate.items())
        self.float_not_a_number += any(not _finite(value) and np.isnan(value).any() for value in reference.values())
        if self._by_channel and self._count <= CHANNEL_SAMPLES:
            for name, value in reference.items():
                if value.ndim >= 3 and value.size and value.shape == candidate[name].shape:
                    self._add_channels(name, np.stack([value, candidate[name]], dtype=np.float32))

    def _add_channels(self, name: str, pair: np.ndarray) -> None:
        # Rows of boxes, and pictures with their channels last, are short at the end.
        last = pair.shape[-1] < pair.shape[2] and (pair.ndim == 4 or pair.shape[-1] != pair.shape[-2])
        others = tuple(axis for axis in range(1, pair.ndim) if axis != (pair.ndim - 1 if last else 2))
        low, high = pair.min(axis=others), pair.max(axis=others)
        if name in self._bounds and self._bounds[name][0].shape == low.shape:
            low, high = np.minimum(low, self._bounds[name][0]), np.maximum(high, self._bounds[name][1])
        self._bounds[name] = low, high

    @property
    def float_is_constant(self) -> bool:
        return self._count > 1 and not self._reference.varies

    def verdict(self) -> str | None:
        if self._not_finite:
            return f"NaN or infinity on {self._not_finite} of {self._count} images"
        if self._reference.varies and not self._candidate.varies:
            return "constant output"
        for name, (low, high) in self._bounds.items():
            with np.errstate(invalid="ignore"):
                expected, given = high - low
            dead = int(((expected > LIVELY_SPAN) & (given == 0)).sum())
            if dead >= DEAD_SHARE * len(expected):
                return f"{dead} of {len(expected)} channels of {name} are constant"
        return None


def _finite(value: np.ndarray) -> bool:
    return value.dtype.kind != "f" or bool(np.isfinite(value).all())
