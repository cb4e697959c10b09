"""benchmark-litert@NAME: times the interpreter alone, without a head or a tail, beside the same body in float32."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from stages.lib.convert.saving import benchmark
from stages.lib.convert.timing import Call
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays
from stages.targets.litert.predictor import LitertPredictor


def main(job: Job) -> None:
    def load(folder: Path, provenance: Any, inputs: Arrays) -> Call:
        predictor = LitertPredictor(folder, provenance)
        predictor.set_inputs(inputs)
        return predictor.interpreter.invoke

    benchmark(job, load, f"LiteRT {version('ai-edge-litert')}")
