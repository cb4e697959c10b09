"""Samples on their way from one toolchain to the next, a file for each, so that memory does not grow with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.step.arrays import read_arrays
from stages.lib.step.predictor import Arrays, Decoded


@dataclass(frozen=True)
class SampleStore:
    """`kind` names a set of samples, such as `inputs` or `outputs`."""

    folder: Path

    def write(self, kind: str, index: int, arrays: Mapping[str, np.ndarray]) -> None:
        (self.folder / kind).mkdir(exist_ok=True)
        # By position, since a name such as `file` would be taken for an argument of savez.
        names, is_decoded = np.array(list(arrays), str), isinstance(arrays, Decoded)
        np.savez(self.folder / kind / f"{index}.npz", *arrays.values(), names=names, is_decoded=is_decoded)

    def read(self, kind: str, index: int) -> Arrays:
        file = read_arrays(self.folder / kind / f"{index}.npz")
        arrays = {str(name): file[f"arr_{position}"] for position, name in enumerate(file["names"])}
        return Decoded(arrays) if file["is_decoded"] else arrays

    def take(self, kind: str, index: int) -> Arrays:
        """Reads a sample for the last time, and frees its space on the disk."""
        arrays = self.read(kind, index)
        (self.folder / kind / f"{index}.npz").unlink()
        return arrays

    def indices(self, kind: str) -> range:
        return range(len(list((self.folder / kind).glob("*.npz"))))
