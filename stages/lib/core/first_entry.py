"""What a target proposes for a new model, when `edgekiln init` or `edgekiln add` writes params.yaml."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelFacts:
    has_images: bool = False
    """Whether there are images to calibrate on."""
    has_samples: bool = False
    """Whether there are images to score on."""
    scored: int | None = None
    """How many images there are to score on, where that is known."""
    has_labels: bool = False
    task: str | None = None
    cut: dict[str, Any] | None = None
    """A cut that takes the decoding off, if the graph has any."""


@dataclass(frozen=True)
class FirstEntry:
    suffix: str = ""
    """The entry is named MODEL-SUFFIX. Empty: the section's name."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Its keys, besides `model`."""
    note: str = ""
    """What the user must check, if a setting is a guess."""
    by_default: bool = False
    """Whether it is written when no --target is given."""
    needs_images: bool = False
    is_scored: bool = True
    """Whether it gets the task's metrics, so that an accuracy gate applies to it."""
