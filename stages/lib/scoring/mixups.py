"""Finds channels of an output that have changed places, as when a converter or an exporter reorders the classes.

Two classes of a thousand hardly move a score. But each of the artifact's two channels then follows the other's float
channel, and noise never does that: it moves a channel away from its own values, but not towards another's.
"""

from collections import defaultdict

import numpy as np

from stages.lib.scoring.outputs import Arrays

SAMPLES, MOST_CHANNELS, VALUES_OF_A_SAMPLE = 16, 4096, 8192
# A channel follows another if their squared distance is this many times less than both that from its own float
# channel and the other's variance, and if it is the nearer of the two for nine in ten of at least eight values.
NEARER, SHARE, LEAST_VALUES = 10, 0.9, 8


class Mixups:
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
