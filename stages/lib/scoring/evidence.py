"""What `init` knows of a model, and the readings of its outputs that a task's `guesses` module proposes from that."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stages.lib.graph.metadata import stated
from stages.lib.scoring.decoding import Arrays

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}


class Support(enum.IntEnum):
    """How good the evidence for a reading is."""

    POSSIBLE = 0
    """Not enough to write it down, but worth a trial on labels."""
    LIKELY = 1
    SHOWN = 2
    """The values in the outputs are typical of it, and of little else."""
    NAMED = 3
    """They fit it, and the output's name says so too."""
    STATED = 4
    """The exporter's metadata says so."""


class Unsupported(Exception):
    """The outputs are of a kind that no task reads. The message says which."""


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
    has_colour: bool = True

    @property
    def first(self) -> Arrays:
        return self.runs[0]

    def only(self) -> tuple[str, list[np.ndarray]] | None:
        """The name of the model's one output, and its value in each run."""
        name = next(iter(self.first))
        return (name, [run[name] for run in self.runs]) if len(self.first) == 1 else None

    def vectors(self) -> np.ndarray | None:
        """With a row for each run, if the model's one output is a vector."""
        only = self.only()
        if not only or not 0 < only[1][0].size == max(only[1][0].shape, default=0):
            return None
        return np.stack([each.ravel() for each in only[1]]) if len({each.shape for each in only[1]}) == 1 else None

    def stated(self, key: str) -> Any:
        return stated(self.metadata, key)


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """0 where either is constant."""
    first, second = (each.ravel() - each.mean(dtype=np.float64) for each in (first, second))
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1))


def mentions(name: str, *words: str) -> bool:
    return any(word in name.casefold() for word in words)
