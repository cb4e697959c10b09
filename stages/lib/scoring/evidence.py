"""What `init` knows of a model, and the readings of its outputs that a task's `guesses` module proposes from that."""

import ast
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stages.lib.scoring.decoding import Arrays

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
MAX_STATED_LENGTH = 1 << 20


class Support(enum.IntEnum):
    """How good the evidence for a reading is."""

    POSSIBLE = 0
    """Not enough to write it down, but worth a trial on labels."""
    LIKELY = 1
    SHOWN = 2
    """The values in the outputs are typical of it, and of little else."""
    STATED = 3
    """The exporter's metadata says so."""


@dataclass(frozen=True)
class Reading:
    task: dict[str, Any]
    support: Support
    why: str
    preprocess: dict[str, Any] = field(default_factory=dict)
    """What such models are usually trained with."""
    resizes: Sequence[dict[str, Any]] = ({"resize": "stretch"}, {"resize": "letterbox"})
    """The ways to fit an image that are worth a trial."""
    notes: dict[str, str] = field(default_factory=dict)
    """The keys of `task` that stay a guess even after a trial, each with the reason."""


@dataclass(frozen=True)
class Evidence:
    size: tuple[int, int]
    inputs: list[np.ndarray]
    """The image input of each run."""
    runs: list[Arrays]
    is_real: bool
    """Whether the runs were on the user's images, as opposed to noise."""
    metadata: Mapping[str, str]

    @property
    def first(self) -> Arrays:
        return self.runs[0]

    def only(self) -> tuple[str, list[np.ndarray]] | None:
        """The name of the model's one output, and its value in each run."""
        name = next(iter(self.first))
        return (name, [run[name] for run in self.runs]) if len(self.first) == 1 else None

    def stated(self, key: str) -> Any:
        """A metadata entry. Ultralytics writes lists and mappings in Python's notation."""
        text = self.metadata.get(key, "")
        try:
            return ast.literal_eval(text[:MAX_STATED_LENGTH])
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text or None

    def class_names(self) -> list[str] | None:
        names = self.stated("names")
        if isinstance(names, dict):
            names = [names.get(index, names.get(str(index))) for index in range(len(names))]
        return names if isinstance(names, list) and names and all(isinstance(name, str) for name in names) else None


def are_probabilities(values: np.ndarray) -> bool:
    return bool(values.size and values.min() >= -1e-3 and values.max() <= 1.001)


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 where either is constant."""
    first, second = (each.ravel() - each.mean(dtype=np.float64) for each in (first, second))
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1))


def mentions(name: str, *words: str) -> bool:
    return any(word in name.casefold() for word in words)
