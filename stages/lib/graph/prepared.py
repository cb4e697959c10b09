"""The graph that `prepare` wrote, with the names that the user knows it by."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.declare.errors import UserError, suggest
from stages.lib.graph import io
from stages.lib.graph.interface import Interface
from stages.lib.graph.walk import name_of
from stages.lib.step.files import read_json, write_json

# The subfolder that holds the graph with open axes, if the model has `open_axes`.
OPEN = "open"


@dataclass
class Prepared:
    model: ir.Model
    interface: Interface
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """The source's node names that now stand for other nodes: several (a function, a shared name) or none (folded)."""
    source: dict[str, Any] = field(default_factory=dict)
    folder: Path = Path()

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
