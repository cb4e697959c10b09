"""The samples that `plan` picked, each with the values that the model's other inputs take for it."""

import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.target import TASK_FUNCTION
from stages.lib.graph.interface import probe_feeds, value_in_range
from stages.lib.graph.runtime import Session
from stages.lib.samples.feeder import INPUTS, Feeder, Sample
from stages.lib.samples.functions import load_function
from stages.lib.step.arrays import read_arrays
from stages.lib.step.feedback import loops_of
from stages.lib.step.files import FOLLOWS, read_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.lib.step.predictor import Arrays

__all__ = ["Sample", "Samples"]


class Samples(Feeder):
    """An input with `from` gets the state that the float model at `graph` has after the frames before."""

    def __init__(
        self,
        plan: dict[str, Any],
        interface: Mapping[str, Any],
        preprocess: Preprocess,
        limit: int | None = None,
        graph: Path | None = None,
    ) -> None:
        function = load_function(preprocess.function, plan["functions"]) if preprocess.function else None
        super().__init__(interface, preprocess, function)
        self.plan, self.synthetic = plan, plan["synthetic"]
        self.entries: list[dict[str, Any]] = plan["samples"][:limit]
        self.loops = loops_of(interface["inputs"])
        self._graph, self._lock = graph, threading.RLock()

    @classmethod
    def of(cls, job: Job, which: Literal["calibration", "holdout"], limit: int | None = None) -> "Samples":
        plan = read_json(job.plan_folder / f"{which}.json")
        if which == "calibration" and job.has_task and job.task.function and (entry := job.planned(TASK_FUNCTION)):
            plan["functions"][entry["path"]] = entry
        interface = read_json(job.graph_folder / "interface.json")
        return cls(plan, interface, job.preprocess, limit, job.graph_folder / "model.onnx")

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Sample]:
        """In order, decoding ahead in threads."""
        return ordered_map(self.load, range(len(self)))

    def drawn(self, index: int) -> dict[str, Any]:
        """The sample's entry, with a value for each input that has a `range`."""
        ranged = (spec for spec in self.interface["inputs"] if "range" in spec)
        values = {spec["name"]: value_in_range(spec, index, place).tolist() for place, spec in enumerate(ranged)}
        return self.entries[index] | ({INPUTS: values} if values else {})

    def load(self, index: int) -> Sample:
        entry = self.entries[index]
        if self.synthetic:
            sample = self._from_feeds(probe_feeds(self.interface, index))
        else:
            sample = self.from_entry(self.drawn(index))
        return replace(sample, feeds=sample.feeds | self._state(index), index=index, entry=entry)

    def _state(self, index: int) -> Arrays:
        """States wait on disk, since any sample may be asked for at any time."""
        if not (self.loops and self._graph and self.entries[index].get(FOLLOWS)):
            return {}
        with self._lock:
            folder, first = Path(self._states.name), index
            while self.entries[first].get(FOLLOWS) and not (folder / f"{first}.npz").exists():
                first -= 1
            for before in range(first, index):
                outputs = self._float_model.run(self.load(before).feeds)
                np.savez(folder / f"{before + 1}.npz", *(outputs[name] for name in self.loops.values()))
            return dict(zip(self.loops, read_arrays(folder / f"{index}.npz").values(), strict=True))

    @cached_property
    def _states(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()

    @cached_property
    def _float_model(self) -> Session:
        assert self._graph is not None
        return Session(self._graph, optimize=False)
