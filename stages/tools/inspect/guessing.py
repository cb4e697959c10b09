"""A first params.yaml entry for a model, from its graph. Whatever the graph does not settle gets a note."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from stages.lib.scoring.evidence import Reading
from stages.prepare.interface import describe, image_layouts

# Divisible by every usual stride.
ASSUMED_SIDE = 256


@dataclass
class Guess:
    preprocess: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=lambda: {"type": "tensors"})
    cut: dict[str, Any] | None = None
    notes: dict[str, str] = field(default_factory=dict)
    """Why a section or a key, such as `preprocess.std`, is only a guess."""
    findings: dict[str, str] = field(default_factory=dict)
    """What settled a section."""
    warnings: list[str] = field(default_factory=list)

    def feed(self, graph: ir.Graph, size: Sequence[int] | None) -> None:
        """What `prepare` needs: the image's layout and size, and a value for each other input."""
        specs = [describe(value) for value in graph.inputs if not value.is_initializer()]
        images = [spec for spec in specs if image_layouts(spec["shape"])]
        if len(images) != 1:
            return
        layout, *others = image_layouts(images[0]["shape"])
        if others:
            self._assume("preprocess", "layout", layout, f"the input's shape also fits {others[0]}")
        axes = dict(zip(layout, images[0]["shape"], strict=True))
        sides = list(size or [axes["h"] or ASSUMED_SIDE, axes["w"] or ASSUMED_SIDE])
        if size:
            self.preprocess["size"] = sides
        elif None in (axes["h"], axes["w"]):
            self._assume("preprocess", "size", sides, "the graph leaves it open: use the size that you deploy at")
        if axes["c"] == 1:
            self.preprocess["color"] = "gray"
        for spec in specs:
            if spec is images[0]:
                continue
            if (spec["shape"] or [0])[-1] == 2 and "scale" not in spec["name"].lower():
                self._assume("inputs", spec["name"], [sides[::-1]], "taken for the image's width and height")
            else:
                self._assume("inputs", spec["name"], 1, "give the value that your application passes")

    def adopt(self, reading: Reading, preprocess: Mapping[str, Any], why: str) -> None:
        """Writes down a reading and its preprocessing, all marked as guesses."""
        self.task = dict(reading.task)
        self.notes |= {"task": reading.why} | {f"task.{key}": note for key, note in reading.notes.items()}
        for key, value in preprocess.items():
            if key not in self.preprocess:
                self._assume("preprocess", key, value, why)

    def settle(self, section: str, finding: str, kept: Collection[str] = ()) -> None:
        """Replaces a section's marks, but for the keys in `kept`, with what a trial found."""
        settled = [section, *(f"{section}.{key}" for key in getattr(self, section) if key not in kept)]
        self.notes = {key: note for key, note in self.notes.items() if key not in settled}
        self.findings[section] = finding

    def _assume(self, section: str, key: str, value: Any, why: str) -> None:
        getattr(self, section)[key] = value
        self.notes[f"{section}.{key}"] = why
