"""Signs, in the raw outputs, that an artifact has stopped working. An average error can hide each of them."""

from collections import defaultdict

import numpy as np

from stages.lib.scoring.decoding import Arrays

# Reducing by channel is slow beside the rest, and a dead channel shows at once.
CHANNEL_SAMPLES = 16
# A channel that moves less than this may fairly round to one value.
LIVELY_SPAN = 0.1
DEAD_SHARE = 0.1
SAMPLES, MOST_CHANNELS, VALUES_OF_A_SAMPLE = 16, 4096, 8192
# A channel follows another if their squared distance is this many times less than both that from its own float
# channel and the other's variance, and if it is the nearer of the two for nine in ten of at least eight values.
NEARER, SHARE, LEAST_VALUES = 10, 0.9, 8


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


class Mixups:
    """Finds channels of an output that have changed places, as when a converter or an exporter reorders the classes.

    Two classes of a thousand hardly move a score. But each of the artifact's two channels then follows the other's
    float channel, and noise never does that: it moves a channel away from its own values, but not towards another's.
    """

    def __init__(self) -> None:
        self._values: dict[tuple[str, int, int], list[np.ndarray]] = defaultdict(list)
        self._count = 0

    def add(self, reference: Arrays, candidate: Arrays) -> None:
        self._count += 1
        for name, value in reference.items() if self._count <= SAMPLES else ():
            if value.dtype.kind != "f" or value.shape != candidate[name].shape or not value.size:
                continue
            axes = [axis for axis, size in enumerate(value.shape) if size > 1]
            for axis in {*axes[:1], *axes[-1:]}:
                if (size := value.shape[axis]) <= MOST_CHANNELS:
                    sides = [np.moveaxis(each, axis, 0).reshape(size, -1) for each in (value, candidate[name])]
                    places = np.random.default_rng(self._count).integers(
                        value.size // size, size=VALUES_OF_A_SAMPLE // size
                    )
                    places = np.unique(places)
                    self._values[name, axis, size].append(np.stack([side[:, places] for side in sides]))

    def found(self) -> str | None:
        for (name, axis, _), pieces in self._values.items():
            expected, given = np.nan_to_num(np.concatenate(pieces, axis=2).astype(np.float64), posinf=0, neginf=0)
            follows = _follows(expected, given)
            if moved := [channel for channel, other in follows.items() if other in follows]:
                return (
                    f"the channels of {name} are in another order than float's: "
                    f"{moved[0]} on axis {axis} holds float's {follows[moved[0]]}"
                )
        return None


def _follows(expected: np.ndarray, given: np.ndarray) -> dict[int, int]:
    """For each of the artifact's channels that follows another of float's, that one. A row is a channel."""
    own, variances = np.square(given - expected).mean(axis=1), expected.var(axis=1)
    energies = np.square(expected).sum(axis=1)
    found: dict[int, int] = {}
    # A channel that keeps to its own values follows no other.
    suspects = np.flatnonzero(own * NEARER > variances)
    for channel, other in zip(suspects, (energies - 2 * given[suspects] @ expected.T).argmin(axis=1), strict=True):
        to_own, to_other = (np.abs(given[channel] - expected[each]) for each in (channel, other))
        # A value that was rounded to zero is nearer to whichever is smaller.
        nearer = (to_other < to_own)[(to_other != to_own) & (given[channel] != 0)]
        if np.square(to_other).mean() * NEARER < min(own[channel], variances[other]) and len(nearer) >= LEAST_VALUES:
            found |= {int(channel): int(other)} if nearer.mean() >= SHARE else {}
    return found
