"""The holdout's samples with the float model's outputs, computed once for all the targets of a model.

They are too large for DVC's cache, so they are a memo: see `stages.lib.declare.stage.Memo`. It keeps an image as its
pixels, since normalising those is quicker than reading the tensor. A sample that is damaged there, or that the memo has
no room for, is computed again by each job.
"""

import pickle
import threading
import zlib
from dataclasses import replace
from pathlib import Path

from stages.lib.graph.runtime import Arrays, Session
from stages.lib.samples.samples import Sample, Samples
from stages.lib.step.job import Job


class Baseline:
    """Any thread may call its methods."""

    def __init__(self, job: Job, samples: Samples) -> None:
        self._job, self._samples = job, samples
        self._kept = Path(job.kept_memo) if job.kept_memo and Path(job.kept_memo).is_dir() else None
        self._room = 0 if self._kept else job.memo_bytes
        self._session: Session | None = None
        self._lock = threading.Lock()

    def load(self, index: int) -> tuple[Sample, Arrays]:
        if kept := self._read(index):
            return kept
        sample = self._samples.load(index)
        outputs = self._float_model().run(sample.feeds)
        if self._room > 0:
            self._write(index, sample, outputs)
        return sample, outputs

    def sample(self, index: int) -> Sample:
        """For a step that needs no outputs. They are computed only if a later step can then read them."""
        if kept := self._read(index):
            return kept[0]
        return self.load(index)[0] if self._room > 0 else self._samples.load(index)

    def _float_model(self) -> Session:
        with self._lock:
            self._session = self._session or Session(self._job.graph_folder / "model.onnx")
            return self._session

    def _read(self, index: int) -> tuple[Sample, Arrays] | None:
        try:
            content = memoryview((self._kept / str(index)).read_bytes()) if self._kept else None
        except OSError:
            return None
        if content is None or content[:4] != _checksum(content[4:], index):
            return None
        sample, outputs = pickle.loads(content[4:])
        tensors = {name: self._samples.images[name].normalise(each) for name, each in sample.pixels_by_input.items()}
        return replace(sample, feeds=sample.feeds | tensors), outputs

    def _write(self, index: int, sample: Sample, outputs: Arrays) -> None:
        others = {name: value for name, value in sample.feeds.items() if name not in sample.pixels_by_input}
        content = pickle.dumps((replace(sample, feeds=others), outputs), protocol=5)
        with self._lock:
            self._room -= len(content)
            if self._room < 0:
                return
        path = self._job.scratch / "memo" / str(index)
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                file.writelines([_checksum(content, index), content])
        except OSError:
            self._room = 0
            path.unlink(missing_ok=True)


def _checksum(content: bytes | memoryview, index: int) -> bytes:
    """It starts from the index, so that one sample's file cannot pass for another's."""
    return zlib.crc32(content, index).to_bytes(4, "little")
