"""How an artifact is run. Each stages/targets/NAME/predictor.py has a subclass of `Predictor`, named `PREDICTOR`.

A predictor also runs on a device, so it needs only the artifact's folder, numpy and the artifact's own runtime.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from stages.lib.declare.deployment import ROWS
from stages.lib.step.parallel import ordered_map

Arrays = dict[str, np.ndarray]
P = TypeVar("P", bound="Predictor")


class Decoded(Arrays):
    """What an artifact gives if it decodes its outputs itself. It replaces both the tail and the task's decoder.

    A detector gives `boxes` [N, 4] (left, top, right and bottom, in the input's pixels), `scores` [N] and `labels` [N].
    """


class Predictor(ABC):
    """Runs the body of an artifact: the part between head.onnx and tail.onnx, or all of it if there is no cut.

    Arrays go in and come out with the names, shapes and types that they have in the ONNX graph. An input that
    provenance.json lists under `pixel_inputs` is the exception: it is uint8 [height, width, channels], resized and in
    the order of `preprocess.color`, and the artifact applies `mean` and `std` itself. One under `rgb_inputs` is uint8
    [1, height, width, 3] in RGB order. If provenance.json has `decodes`, the results are `Decoded`.
    """

    files: ClassVar[tuple[str, ...]]
    """The files or folders of the artifact that hold the model, which `size_bytes` counts."""
    thread_safe = False
    """Whether several threads may call `predict` at once."""

    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        """`threads` is how many threads the runtime may use for one prediction."""
        self.folder, self.provenance, self.threads = folder, provenance, threads

    @abstractmethod
    def predict(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """Runs one sample. `inputs` may hold more arrays than the artifact reads."""

    def predict_all(self, samples: Iterable[Mapping[str, np.ndarray]]) -> Iterator[Arrays]:
        """The results in order. A runtime that is faster on batches overrides this."""
        return ordered_map(self.predict, samples) if self.thread_safe else map(self.predict, samples)

    def results_in(self, outputs: Arrays) -> Arrays:
        """What `predict` gives for the outputs of an ONNX graph, which may be `ROWS`."""
        if not self.provenance.get("decodes"):
            return outputs
        rows = outputs[ROWS][0, outputs[ROWS][0, :, 4] > 0]
        return Decoded(boxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].astype(np.int64))

    def metrics(self) -> dict[str, Any]:
        """Further entries for metrics/NAME.json."""
        return {}

    def close(self) -> None:  # noqa: B027 (most runtimes hold nothing that needs it)
        """Releases a device or a temporary folder."""

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
