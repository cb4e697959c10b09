"""What the default INT8 recipe must reach on real models, and how that is measured."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from stages.lib.core.job import Job
from stages.lib.core.parallel import ordered_map
from stages.lib.graph import io
from stages.lib.graph.editing import Editor
from stages.lib.graph.layers import layers
from stages.lib.graph.nodes import attributes, constant, source
from stages.lib.graph.runtime import Session
from stages.lib.graph.saturation import can_saturate
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import Comparison, Measurement
from stages.lib.timing.cpu import int8_kernels_saturate
from stages.lib.timing.timing import interleaved_medians
from tests.quantize.building import ExactSession

REPEATS = 3


@dataclass(frozen=True)
class Goal:
    metric: str
    score: float
    speed: float
    """As a multiple of the speed of ONNX Runtime's advice."""
    below_float: bool = False
    """Whether `score` is a drop from the float model's."""

    def least(self, float_score: float) -> float:
        return float_score - self.score if self.below_float else self.score


GOALS = {
    "yolov5n_raw_416": Goal("map", 27.1, 1.1),
    "yolov5n_320": Goal("map", 24.0, 1.0),
    "deimv2_atto_opset18_raw": Goal("map", 25.3, 1.25),
    "efficientnet_lite0_224": Goal("top1", 85.3, 1.0),
    "realesr_animevideov3_x4_128": Goal("psnr_db", 43.0, 2.2),
    "resnet18": Goal("top1", 0.7, 1.0, below_float=True),
}


def score(job: Job, artifacts: Mapping[str, Path], metric: str) -> dict[str, dict[str, float]]:
    """On the holdout, with default session options. A file that saturates here is also scored with exact sums."""
    if not artifacts:
        return {}
    sessions: dict[tuple[str, str], Session | ExactSession] = {}
    for name, path in artifacts.items():
        sessions[name, "score"] = Session(path)
        if int8_kernels_saturate() and can_saturate(model := io.load(path)):
            sessions[name, "exact_score"] = ExactSession(_unshared(model))
    samples, exact = Samples.of(job, "holdout"), Session(job.graph_folder / "model.onnx")
    comparisons = {key: Comparison(job.task, samples, labelled=True) for key in sessions}

    def measure(index: int) -> list[Measurement]:
        sample = samples.load(index)
        reference = exact.run(sample.feeds)
        return [comparisons[key].measure(sample, reference, each.run(sample.feeds)) for key, each in sessions.items()]

    for measurements in ordered_map(measure, range(len(samples))):
        for comparison, measured in zip(comparisons.values(), measurements, strict=True):
            comparison.record(measured)
    found: dict[str, dict[str, float]] = {}
    for (name, column), comparison in comparisons.items():
        metrics = comparison.metrics()
        found.setdefault(name, {"exact_score": metrics[metric]})[column] = metrics[metric]
        if f"float_{metric}" in metrics:
            found[name]["float"] = metrics[f"float_{metric}"]
    return found


def _unshared(model: ir.Model) -> ir.Model:
    """The runtime cannot make weights unsigned if two layers share them, or their zero point."""
    editor = Editor(model)
    for node in layers(model.graph):
        stored = source(node, 1).producer()
        if stored is not None and stored.op_type == "DequantizeLinear" and constant(stored.inputs[0]) is not None:
            copies = [constant(value) for value in stored.inputs]
            node.replace_input_with(1, editor.add(node, stored.op_type, copies, **attributes(stored)))
    editor.tidy()
    return model


def median_seconds(job: Job, models: Sequence[Path]) -> list[float]:
    """On one thread, taking turns."""
    feeds = Samples.of(job, "holdout").load(0).feeds
    calls = [partial(Session(path).run, feeds) for path in models]
    repeats = [interleaved_medians(*calls) for _ in range(REPEATS)]
    return [statistics.median(times) for times in zip(*repeats, strict=True)]
