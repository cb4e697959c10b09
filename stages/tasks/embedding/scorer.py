"""Task `embedding`: the share of holdout images whose nearest neighbour in the holdout stays the same."""

import functools
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lib.samples.samples import Sample
from stages.lib.scoring.collapse import Variation
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.margins import share_margin
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.embedding.results import unit_vector

BYTES_AT_ONCE, MOST_AT_ONCE = 1 << 19, 512
NEIGHBOURS_SHOWN = 3


class Vectors:
    """One for each image, in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.count = self._length = 0

    def add(self, vector: np.ndarray) -> None:
        self._file.seek(0, 2)
        self._file.write(vector.tobytes())
        self.count, self._length = self.count + 1, len(vector)

    def _blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        rows = min(max(BYTES_AT_ONCE // (4 * self._length), 1), MOST_AT_ONCE)
        for start in range(0, self.count, rows):
            self._file.seek(4 * self._length * start)
            yield start, np.frombuffer(self._file.read(4 * self._length * rows), np.float32).reshape(-1, self._length)

    def cosines(self, vectors: np.ndarray, first: int) -> np.ndarray:
        """Of the images from `first` on with every image, but not with themselves."""
        table = np.hstack([vectors.astype(np.float64) @ block.T for _, block in self._blocks()])
        table[np.arange(len(vectors)), first + np.arange(len(vectors))] = -2
        # Copies of one image must tie exactly, however the sums were ordered.
        return table.round(12)

    def nearest(self) -> np.ndarray:
        return np.concatenate([self.cosines(block, start).argmax(axis=1) for start, block in self._blocks()])


@dataclass(frozen=True)
class Pair:
    reference: np.ndarray
    candidate: np.ndarray


class EmbeddingScorer(Scorer[Pair]):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._reference, self._candidate = Vectors(), Vectors()
        self._variation = Variation()

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Pair:
        return Pair(unit_vector(reference, self.setup), unit_vector(candidate, self.setup))

    def record(self, measured: Pair) -> None:
        self._reference.add(measured.reference)
        self._candidate.add(measured.candidate)
        self._variation.add({"vector": measured.reference})
        vars(self).pop("_kept", None)

    @functools.cached_property
    def _kept(self) -> int:
        """How many images keep their nearest neighbour."""
        return int((self._reference.nearest() == self._candidate.nearest()).sum())

    def metrics(self) -> dict[str, float]:
        return {} if self.unscored() else {"agreement": round(100 * self._kept / self._reference.count, 2)}

    def margin(self) -> float | None:
        count = self._reference.count
        return None if self.unscored() else share_margin(count - self._kept, 0, count)

    def loss(self, measured: Pair) -> float:
        return 1000 * (1 - float(measured.reference @ measured.candidate))

    def example(self, sample: Sample, measured: Pair) -> dict[str, Any]:
        sides = {"float": (self._reference, measured.reference), "artifact": (self._candidate, measured.candidate)}
        neighbours = {}
        for side, (vectors, vector) in sides.items():
            cosines = vectors.cosines(vector[None], sample.index)[0]
            nearest = np.argsort(-cosines, kind="stable")[: min(NEIGHBOURS_SHOWN, vectors.count - 1)].tolist()
            neighbours[side] = [self._shown(index) | {"cosine": round(float(cosines[index]), 3)} for index in nearest]
        return {"neighbours": neighbours, "facts": [f"cosine to float {measured.reference @ measured.candidate:.4f}"]}

    def _shown(self, index: int) -> dict[str, Any]:
        return self.setup.shown(self.setup.samples.load(index))

    def collapse(self) -> str | None:
        count = self._reference.count
        if count >= 20 and not self.unscored() and self._kept <= max(2, count / 20):
            return f"float's nearest neighbour for only {self._kept} of {count} images"
        return None

    def unscored(self) -> str | None:
        if self._reference.count < 3:
            return "With fewer than 3 images, no nearest neighbour can change. Add more to the holdout."
        if not self._variation.varies:
            return "The float model gives every image the same vector. Check `preprocess` and `task.outputs`."
        return None


SCORER = EmbeddingScorer
