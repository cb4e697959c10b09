"""The holdout's samples with the float model's outputs, computed once for all the targets of a model.

They are too large for DVC's cache, so they are a memo: see `stages.lib.declare.stage.Memo`. A sample that the memo has
no room for is computed again by each job.
"""

import pickle
import threading
from contextlib import suppress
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
        if kept := self._read(index, 2):
            return kept[0], kept[1]
        sample = self._samples.load(index)
        outputs = self._float_model().run(sample.feeds)
        if self._room > 0:
            self._write(index, sample, outputs)
        return sample, outputs

    def sample(self, index: int) -> Sample:
        """For a step that needs no outputs. They are computed only if a later step can then read them."""
        if kept := self._read(index, 1):
            return kept[0]
        return self.load(index)[0] if self._room > 0 else self._samples.load(index)

    def _float_model(self) -> Session:
        with self._lock:
            self._session = self._session or Session(self._job.graph_folder / "model.onnx")
            return self._session

    def _read(self, index: int, parts: int) -> list:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            if self._kept:
                with (self._kept / str(index)).open("rb") as file:
                    return [pickle.load(file) for _ in range(parts)]
        return []

    def _write(self, index: int, *parts: object) -> None:
        path = self._job.scratch / "memo" / str(index)
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                for part in parts:
                    pickle.dump(part, file, protocol=5)
                size = file.tell()
        except OSError:
            size = self._job.memo_bytes
        with self._lock:
            self._room -= size
            if self._room < 0:
                path.unlink(missing_ok=True)
