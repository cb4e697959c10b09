"""The graph that `prepare` wrote, with the names that the user knows it by, and the axes that it keeps open."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypedDict

import onnx_ir as ir

from stages.lib.declare.errors import UserError, suggest
from stages.lib.graph import io
from stages.lib.graph.interface import Interface, probe_feeds
from stages.lib.graph.nodes import name_of, shape_of
from stages.lib.graph.runtime import Runner, RuntimeRefusal, Session
from stages.lib.step.files import read_json, write_json

# The subfolder that holds the graph with open axes, if the model has `open_axes`.
OPEN = "open"
SCALES = "scales.json"


class SourceScales(TypedDict):
    """Of a source that is quantized already."""

    tensors: dict[str, list[float]]
    """The scale and the zero point of each, by name, for levels from 0 to 255."""
    weights: dict[str, list[float]]
    """By the layer's name: one scale, or one for each channel."""


@dataclass
class Prepared:
    model: ir.Model
    interface: Interface
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """The source's node names that now stand for other nodes: several (a function, a shared name) or none (folded)."""
    source: dict[str, Any] = field(default_factory=dict)
    folder: Path = Path()
    scales: SourceScales | None = None

    @classmethod
    def load(cls, folder: Path) -> "Prepared":
        interface, aliases, source = (read_json(folder / f"{name}.json") for name in ("interface", "names", "source"))
        return cls(io.load(folder / "model.onnx"), interface, aliases, source, folder)

    @classmethod
    def load_open(cls, folder: Path) -> "Prepared":
        """For a target that keeps the model's `open_axes` open. With none, this is the same as `load`."""
        return cls.load(folder / OPEN if (folder / OPEN).is_dir() else folder)

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        io.save(self.model, folder / "model.onnx")
        for name, content in (("interface", self.interface), ("names", self.aliases), ("source", self.source)):
            write_json(folder / f"{name}.json", content)
        if self.scales:
            write_json(folder / SCALES, self.scales)

    def node_names(self) -> dict[str, list[str]]:
        """Every name that a user may give for a node, with the nodes that it means."""
        return {name_of(node): [name_of(node)] for node in self.model.graph.all_nodes()} | self.aliases

    def match_nodes(self, patterns: Iterable[str], key: str) -> set[str]:
        """The nodes that these names and globs mean. `key` is the setting that holds them, for the message."""
        known = self.node_names()
        matched: set[str] = set()
        for pattern in patterns:
            names = [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]
            if not names:
                raise UserError(f"`{key}`: {pattern!r} matches no node.{self._hint(pattern, known)}")
            matched.update(node for name in names for node in known[name])
        return matched

    def _hint(self, pattern: str, known: Iterable[str]) -> str:
        for node in self.model.graph:
            if any(value.name == pattern for value in node.outputs):
                return f" It is a tensor; the node that computes it is {node.name!r}."
        return suggest(pattern.strip("*"), known) or " `edgekiln inspect` and Netron show the model's nodes."


def restore_axis_names(model: ir.Model | None, interface: Interface) -> None:
    """While a graph is being built, an open dimension's name holds its typical size. A saved file gets the source's."""
    if model is None or not (opened := interface["open"]):
        return
    graph, declared = model.graph, opened["axis_names"]
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if (sizes := shape_of(value)) is not None and None in sizes:
            names = declared.get(name_of(value), [])
            names = names if len(names) == len(sizes) else [None] * len(sizes)
            value.shape = ir.Shape(name if size is None else size for size, name in zip(sizes, names, strict=True))


def check_other_size(run_artifact: Runner, prepared: Prepared, label: str) -> None:
    """Runs the artifact at a size that it was not built at. Its outputs must have the float model's shapes there."""
    if not (opened := prepared.interface["open"]):
        return
    feeds = probe_feeds(prepared.interface, shapes=opened["other_shapes"])
    problem = f"{label} does not keep `open_axes` open: with the input shapes {opened['other_shapes']}"
    remedy = "List fewer axes in `open_axes`."
    try:
        outputs = run_artifact(feeds)
    except RuntimeRefusal as error:
        raise UserError(f"{problem}, it fails. {remedy} The error was: {error}") from None
    expected = Session(prepared.model, optimize=False).run(feeds)
    for spec in prepared.interface["outputs"]:
        name = spec["name"]
        depends_on_the_data = None in (spec["shape"] or [None])
        if not depends_on_the_data and outputs[name].shape != expected[name].shape:
            shapes = f"{list(outputs[name].shape)}, and the float model gives {list(expected[name].shape)}"
            raise UserError(f"{problem}, its output {name!r} has the shape {shapes}. {remedy}")


def open_axes_record(interface: Interface) -> dict[str, Any]:
    """For provenance.json."""
    return {"open_axes": opened["axes"]} if (opened := interface["open"]) else {}
