"""A first params.yaml entry for a model, from its graph. Whatever the graph does not settle gets a note."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.samples.decode import is_array_file
from stages.lib.samples.ignored import is_litter
from stages.lib.scoring.evidence import Reading
from stages.prepare.interface import USUAL_CHANNELS, describe, image_layouts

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
    subfolders: dict[str, str] = field(default_factory=dict)
    """For a model with several image inputs: the subfolder of the images that feeds each."""

    def feed(self, graph: ir.Graph, size: Sequence[int] | None, folder: Path | None = None) -> None:
        """What `prepare` needs: the image's layout and size, and a value for each other input."""
        specs = [describe(value) for value in graph.inputs if not value.is_initializer()]
        images = [spec for spec in specs if image_layouts(spec["shape"])]
        channels = USUAL_CHANNELS if images else (4,)
        images = images or [spec for spec in specs if image_layouts(spec["shape"], channels)]
        if len(images) > 1 and folder:
            self._find_subfolders(folder, [spec["name"] for spec in images])
        if len(images) != 1 and not self.subfolders:
            return
        layout, *others = image_layouts(images[0]["shape"], channels)
        if others:
            self._assume("preprocess", "layout", layout, f"the input's shape also fits {others[0]}")
        axes = dict(zip(layout, images[0]["shape"], strict=True))
        sides = list(size or [axes["h"] or ASSUMED_SIDE, axes["w"] or ASSUMED_SIDE])
        if size:
            self.preprocess["size"] = sides
        elif None in (axes["h"], axes["w"]):
            self._assume("preprocess", "size", sides, "the graph leaves it open: use the size that you deploy at")
        if axes["c"] == 4:
            self._assume(
                "preprocess", "color", "rgba", "the input has four channels, so each file's fourth is read too"
            )
        elif axes["c"] == 1 and len(images) == 1:
            self.preprocess["color"] = "gray"
        for spec in specs:
            if spec in images:
                continue
            if (spec["shape"] or [0])[-1] == 2 and "scale" not in spec["name"].lower():
                self._assume("inputs", spec["name"], [sides[::-1]], "taken for the image's width and height")
            else:
                self._assume("inputs", spec["name"], 1, "give the value that your application passes")

    def _find_subfolders(self, folder: Path, inputs: list[str]) -> None:
        self.subfolders = subfolders_by_name(folder, inputs)
        if not self.subfolders and (in_order := subfolders_in_order(folder, inputs)):
            self.subfolders = in_order
            self.notes["images"] = "the subfolders are given to the inputs in alphabetical order"
        if not self.subfolders and not any(is_array_file(file.name) for file in folder.rglob("*")):
            example = ", ".join(f"{name}: FOLDER" for name in inputs)
            self.warnings.append(
                f"the model has {len(inputs)} image inputs, and your images have no subfolder for each. Before "
                f"`dvc repro`, give `images` a folder for each input, as in `{{{example}}}`."
            )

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


def subfolders_by_name(folder: Path, inputs: Sequence[str]) -> dict[str, str]:
    """Empty unless each input has a subfolder of its own whose name is, holds or is part of the input's."""
    names, found = _subfolders(folder), {}
    for name in inputs:
        same = [each for each in names if each.casefold() == name.casefold()]
        alike = [each for each in names if each.casefold() in name.casefold() or name.casefold() in each.casefold()]
        if len(fitting := same or alike) == 1:
            found[name] = fitting[0]
    return found if len(set(found.values())) == len(inputs) else {}


def subfolders_in_order(folder: Path, inputs: Sequence[str]) -> dict[str, str]:
    """Empty unless there are as many subfolders as inputs, and all hold files of the same names."""
    names = _subfolders(folder)
    stems = {frozenset(file.stem for file in (folder / name).rglob("*") if not is_litter(file.name)) for name in names}
    return dict(zip(inputs, names, strict=True)) if len(names) == len(inputs) and len(stems) == 1 else {}


def _subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not is_litter(entry.name))
