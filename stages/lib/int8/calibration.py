"""What a recipe may learn from: the calibration samples and their statistics. The holdout is out of its reach."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import onnx_ir as ir

from stages.lib.core.console import progress
from stages.lib.core.job import Job
from stages.lib.core.parallel import ordered_map
from stages.lib.core.task import Task
from stages.lib.graph import layers
from stages.lib.graph.chain import Chain
from stages.lib.graph.cut import Parts
from stages.lib.graph.gatherer import Gatherer
from stages.lib.graph.nodes import kind, producer, source
from stages.lib.graph.runtime import Arrays
from stages.lib.graph.statistics import Statistics, TensorStatistics
from stages.lib.graph.walk import name_of
from stages.lib.samples.samples import Samples
from stages.lib.scoring.scoring import has_row_picker

T = TypeVar("T")

# A pass over the samples is sized by its multiplications, never by the clock, which would change the artifact.
PASS_MULTIPLICATIONS = 4 * 10**11
FEWEST_SAMPLES = 32
CHECK_SAMPLES = 16


@dataclass
class Calibration:
    samples: Samples
    read_statistics: Callable[[], Statistics]
    chain: Chain = field(default_factory=Chain)
    task: Task | None = None
    picks_rows: bool = False

    @classmethod
    def of(cls, job: Job, parts: Parts) -> "Calibration":
        samples = Samples.of(job, "calibration")
        picks_rows = any(part is not None and has_row_picker(part) for part in (parts.body, parts.tail))
        chain = parts.chain(optimize=False)
        return cls(
            samples,
            lambda: Statistics.load(job.statistics_folder),
            chain,
            job.task if job.has_task else None,
            picks_rows,
        )

    @cached_property
    def statistics(self) -> Statistics:
        return self.read_statistics()

    def affordable(self, model: ir.Model, most: int) -> int:
        """How many samples one pass over this model takes."""
        work = layers.work(layers.layers(model.graph))
        return min(len(self.samples), most, max(FEWEST_SAMPLES, PASS_MULTIPLICATIONS // max(work, 1)))

    def held_back(self, model: ir.Model) -> range:
        """The last samples, on which no weights are rounded, so that they can check the result. One must do both."""
        count = max(1, self.affordable(model, 4 * CHECK_SAMPLES) // 4)
        return range(len(self.samples) - 1, len(self.samples) - 1 - count, -1)

    def inputs(self, index: int) -> Arrays:
        """The body's inputs for one sample."""
        return self.chain.before(self.samples.load(index).feeds)

    def each(self, function: Callable[[Arrays], T], count: int, label: str, workers: int) -> Iterator[T]:
        """Applies `function` to the body's inputs for the first samples, in threads and in order."""
        count = min(count, len(self.samples))
        results = ordered_map(lambda index: function(self.inputs(index)), range(count), workers)
        return progress(results, count, label)

    def measure(self, model: ir.Model, names: Iterable[str], most: int = 128) -> Statistics:
        """The statistics of these tensors. Only those that a rewrite made are gathered anew."""
        names = list(names)
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        found = Statistics({name: known for name in names if (known := self._known(values[name]))})
        if missing := [name for name in names if name not in found]:
            found.update(self.gather(model, missing, most))
        found.require_finite(names)
        return found

    def _known(self, value: ir.Value) -> TensorStatistics | None:
        while value.name not in self.statistics and kind(value.producer()) in ("Reshape", "Transpose", "Flatten"):
            value = source(producer(value))
        return self.statistics.get(name_of(value))

    def gather(self, model: ir.Model, names: list[str] | None, most: int) -> Statistics:
        gatherer = Gatherer(model, names)
        feeds = self.each(lambda values: values, self.affordable(model, most), "ranges", gatherer.workers)
        return gatherer.gather(feeds, [entry["path"] for entry in self.samples.entries])
