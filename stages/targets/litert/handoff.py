"""What the first step of `litert` leaves in scratch for the second."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.targets.litert.program import Program

_FILE = "programs.pickle"


@dataclass(frozen=True)
class Handoff:
    artifact: Program
    plain: Program
    """The body in float32."""
    rewritten: Program | None
    """For int8: the graph that was quantized, still in float32."""
    cut: dict[str, Any] | None

    def save(self, folder: Path) -> None:
        with (folder / _FILE).open("wb") as file:
            pickle.dump(self, file)

    @classmethod
    def load(cls, folder: Path) -> "Handoff":
        with (folder / _FILE).open("rb") as file:
            return pickle.load(file)
