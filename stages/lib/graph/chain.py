"""Runs what lies around a body: the head before it and the tail after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.graph.runtime import Arrays, Session


@dataclass(frozen=True)
class Chain:
    head: Session | None = None
    tail: Session | None = None

    @classmethod
    def load(cls, folder: Path) -> "Chain":
        head, tail = (Session(path) if path.exists() else None for path in (folder / "head.onnx", folder / "tail.onnx"))
        return cls(head, tail)

    def before(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        """The source's inputs, and the body's."""
        return {**feeds, **(self.head.run(feeds) if self.head else {})}

    def after(self, values: Mapping[str, np.ndarray], body_outputs: Mapping[str, np.ndarray]) -> Arrays:
        """The source's outputs."""
        return self.tail.run({**values, **body_outputs}) if self.tail else dict(body_outputs)

    def run(self, body: Session, feeds: Mapping[str, np.ndarray]) -> Arrays:
        values = self.before(feeds)
        return self.after(values, body.run(values))
