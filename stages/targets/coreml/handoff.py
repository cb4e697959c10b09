"""The files that pass from one toolchain to the next, in the job's `work` folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.core.files import read_json, write_json
from stages.targets.coreml.features import Arrays, Features

PACKAGE = "model.mlpackage"


@dataclass(frozen=True)
class Handoff:
    folder: Path

    @property
    def graph(self) -> Path:
        return self.folder / "adapted.onnx"

    @property
    def parity(self) -> Path:
        return self.folder / "parity.json"

    @property
    def runtime(self) -> Path:
        return self.folder / "runtime.txt"

    def write_features(self, features: Features) -> None:
        write_json(self.folder / "features.json", features.to_json())

    def read_features(self) -> Features:
        return Features.from_json(read_json(self.folder / "features.json"))

    def write(self, kind: str, index: int, arrays: Arrays) -> None:
        (self.folder / kind).mkdir(exist_ok=True)
        # By position, since a name such as `file` would be taken for an argument of savez.
        np.savez(self.folder / kind / f"{index}.npz", *arrays.values(), names=np.array(list(arrays), str))

    def read(self, kind: str, index: int) -> Arrays:
        with np.load(self.folder / kind / f"{index}.npz", allow_pickle=False) as arrays:
            return {str(name): arrays[f"arr_{position}"] for position, name in enumerate(arrays["names"])}

    def indices(self, kind: str) -> Sequence[int]:
        return range(len(list((self.folder / kind).glob("*.npz"))))
