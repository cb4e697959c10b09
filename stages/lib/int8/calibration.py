"""What a recipe may learn from: the calibration samples and their statistics. The holdout is out of its reach."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from stages.lib.declare.task import Task
from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.calibrator import Calibrator, Statistics, TensorStatistics
from stages.lib.graph.cut import Parts
from stages.lib.graph.nodes import attributes, is_activation, kind, name_of, producer, source, typical_shape
from stages.lib.graph.prepared import SCALES, SourceScales
from stages.lib.graph.runtime import Arrays, Fetcher, Session
from stages.lib.graph.session import Chain
from stages.lib.rewrite.passes import each_node, run_passes
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import has_row_picker
from stages.lib.step.console import progress
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map

T = TypeVar("T")

# A pass over the samples is sized by its multiplications, never by the clock, which would change the artifact.
PASS_MULTIPLICATIONS = 4 * 10**11
FEWEST_SAMPLES = 32
CHECK_SAMPLES = 16
# Their float kernels add in as many lanes as the CPU has. Their double kernels are the same code everywhere.
SUMMED_IN_LANES = ("Softmax", "LogSoftmax")
CHANNEL_SAMPLES = 32


@dataclass
class Calibration:
    samples: Samples
    read_statistics: Callable[[], Statistics]
    chain: Chain = field(default_factory=Chain)
    task: Task | None = None
    picks_rows: bool = False
    layouts: Mapping[str, str] = field(default_factory=dict)
    """Of each input that takes a picture, by name."""
    batch: int = 1
    source_scales: SourceScales | None = None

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
            {image["name"]: image["layout"] for image in samples.interface["images"]},
            samples.interface["batch"],
            read_json(scales) if (scales := job.graph_folder / SCALES).exists() else None,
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
        calibrator = Calibrator(model, names)
        feeds = self.each(lambda values: values, self.affordable(model, most), "measuring ranges", calibrator.workers)
        return calibrator.gather(feeds, [entry["path"] for entry in self.samples.entries])


def portable_session(model: ir.Model, fetch: Sequence[str] | None = None, arena: bool = True) -> Session:
    return Session(portable(model), optimize=False, fetch=fetch, arena=arena)


def portable(model: ir.Model) -> ir.Model:
    """The model, or a copy with the same names, whose results do not depend on the CPU, as an artifact's must not."""
    if not any(kind(node) in SUMMED_IN_LANES for node in model.graph):
        return model
    return run_passes(Editor(model.clone()), [_sum_in_doubles]).model


@each_node(*SUMMED_IN_LANES)
def _sum_in_doubles(node: ir.Node, build: Builder) -> ir.Value | None:
    if not is_activation(source(node)):
        return None
    result = build(node.op_type, build.cast(source(node), np.float64), **attributes(node))
    return build("Cast", result, to=ir.DataType.FLOAT.value)


@dataclass(frozen=True)
class Channels:
    """The range and the variance of each channel of a tensor, which its one histogram hides."""

    low: np.ndarray
    high: np.ndarray
    """Widened to hold zero, as every quantized range does."""
    variance: np.ndarray
    seen: int
    """How many values of each channel the range is from."""

    @property
    def widths(self) -> np.ndarray:
        return self.high - self.low

    @property
    def width(self) -> float:
        return float(self.high.max() - self.low.min())

    def scaled(self, factors: np.ndarray) -> "Channels":
        return Channels(self.low * factors, self.high * factors, self.variance * factors**2, self.seen)


def measure_channels(model: ir.Model, values: Iterable[ir.Value], calibration: Calibration) -> dict[ir.Value, Channels]:
    """Along axis 1. A tensor that is empty or not finite is left out."""
    values = [value for value in dict.fromkeys(values) if value.shape and isinstance([*value.shape, 0][1], int)]
    values = [value for value in values if len(value.shape or ()) > 1]
    if not values:
        return {}
    fetcher = Fetcher(model, map(name_of, values))

    def read(feeds: Arrays) -> list[np.ndarray]:
        summaries = {name: _summary(arrays[name]) for arrays in fetcher.batches(feeds) for name in arrays}
        return [summaries[name_of(value)] for value in values]

    totals: list[np.ndarray] = []
    samples = calibration.affordable(model, CHANNEL_SAMPLES)
    with np.errstate(all="ignore"):
        for summaries in calibration.each(read, samples, "measuring channels", fetcher.workers):
            pairs = zip(totals, summaries, strict=False)
            totals = [np.vstack([np.maximum(old[:2], new[:2]), old[2:] + new[2:]]) for old, new in pairs] or summaries
        found = {}
        for value, total in zip(values, totals, strict=True):
            depth, height, count, first, second = total
            if total.size and np.isfinite(total).all() and count.all():
                seen = samples * math.prod(typical_shape(value)[2:]) * typical_shape(value)[0]
                found[value] = Channels(-depth, height, np.maximum(second / count - (first / count) ** 2, 0), seen)
    return found


def _summary(array: np.ndarray) -> np.ndarray:
    """Rows: the depth below zero, the height above it, the count, the sum, and the sum of squares."""
    planes = array.reshape(*array.shape[:2], int(np.prod(array.shape[2:])))
    # Sums are over a share of each plane, in float64, so that their order does not matter.
    some = planes[:, :, :: planes.shape[2] // 512 * 2 + 1].astype(np.float64)
    with np.errstate(all="ignore"):
        extremes = [-planes.min(axis=(0, 2), initial=0), planes.max(axis=(0, 2), initial=0)]
        count = np.full(planes.shape[1], some.shape[0] * some.shape[2])
        return np.stack([*extremes, count, some.sum(axis=(0, 2)), np.einsum("ncp,ncp->c", some, some)])
