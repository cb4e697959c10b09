"""What passes from the onnx toolchain to the converter: files in the job's `work` folder, and the source's picks.

A difference in the last bit can change which index a TopK or an ArgMax picks, and that would move whole rows of the
output. So while a conversion is compared with the source, they break ties as the source did.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.convert.compare import FLOAT
from stages.lib.convert.proof import Run, value_range
from stages.lib.scoring.store import SampleStore
from stages.lib.step.files import read_json, write_json
from stages.lib.step.predictor import Arrays
from stages.targets.coreml.features import Features

PICKING_OPS = ("TopK", "ArgMax", "ArgMin")
# Among a proof's inputs, the names of what the source picked start with this.
PICKED = "picked/"
# In fp16, two scores count as tied if they are this close, as a share of their range.
TIE_IN_FP16 = 0.1


class Handoff(SampleStore):
    @property
    def graph(self) -> Path:
        return self.folder / "adapted.onnx"

    @property
    def cut(self) -> Path:
        return self.folder / "cut.json"

    @property
    def metadata(self) -> Path:
        return self.folder / "metadata.json"

    def write_features(self, features: Features) -> None:
        write_json(self.folder / "features.json", features.to_json())

    def read_features(self) -> Features:
        return Features.from_json(read_json(self.folder / "features.json"))


@dataclass(frozen=True)
class Picks:
    indices: Collection[np.ndarray] = ()
    """What each picking node of the source chose, for one sample."""
    tolerance: float = 0.0
    """The gap that counts as a tie, as a share of the scores' range."""

    def settle(self, scores: np.ndarray, own: np.ndarray, axis: int) -> np.ndarray:
        """The source's indices if the scores that they pick tie with those that `own` picks, or else `own`."""
        if any(np.array_equal(theirs.ravel(), own.ravel()) for theirs in self.indices):
            return own
        aligned = own if own.ndim == scores.ndim else np.expand_dims(own, axis)
        best = np.take_along_axis(scores, aligned, axis).astype(np.float64)
        result, smallest_gap = own, self.tolerance * value_range(scores)
        for theirs in self.indices:
            if theirs.size == own.size and theirs.max() < scores.shape[axis]:
                picked = np.take_along_axis(scores, theirs.reshape(aligned.shape), axis)
                gap = np.abs(picked - best).max(initial=0, where=picked != best)
                if gap <= smallest_gap:
                    result, smallest_gap = theirs.reshape(own.shape).astype(own.dtype), gap
        return result


def following(run: Callable[[Arrays, Picks], Arrays], tie: float = FLOAT.share) -> Run:
    """For the proof: `run`, with the source's picks for each sample."""

    def followed(feeds: Arrays) -> Arrays:
        return run(feeds, Picks([array for name, array in feeds.items() if name.startswith(PICKED)], tie))

    return followed
