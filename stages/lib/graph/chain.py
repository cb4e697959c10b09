"""Runs the parts of a cut model: head.onnx before the body, and tail.onnx after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.graph.session import BaseSession, FileSession
from stages.lib.step.predictor import Arrays, Decoded


@dataclass(frozen=True)
class Chain:
    head: BaseSession | None = None
    tail: BaseSession | None = None

    @classmethod
    def load(cls, folder: Path, threads: int = 1) -> "Chain":
        paths = folder / "head.onnx", folder / "tail.onnx"
        return cls(*(FileSession(path, threads) if path.exists() else None for path in paths))

    def before(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        """Runs the head. Returns the source's inputs together with the body's."""
        return {**feeds, **(self.head.run(feeds) if self.head else {})}

    def after(self, values: Mapping[str, np.ndarray], body_outputs: Mapping[str, np.ndarray]) -> Arrays:
        """Runs the tail to get the source's outputs. Results that the body has decoded itself skip it."""
        if isinstance(body_outputs, Decoded):
            return body_outputs
        return self.tail.run({**values, **body_outputs}) if self.tail else dict(body_outputs)

    def run(self, body: BaseSession, feeds: Mapping[str, np.ndarray]) -> Arrays:
        values = self.before(feeds)
        return self.after(values, body.run(values))
