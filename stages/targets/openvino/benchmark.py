"""benchmark-openvino@NAME: times OpenVINO alone, without a head or a tail, beside the same body in float32."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from stages.lib.convert.saving import benchmark
from stages.lib.convert.timing import Call
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays
from stages.targets.openvino.predictor import OpenvinoPredictor


def main(job: Job) -> None:
    def load(folder: Path, provenance: Any, inputs: Arrays) -> Call:
        predictor = OpenvinoPredictor(folder, provenance)
        predictor.predict(inputs)
        return lambda: predictor.request.infer(share_outputs=True)

    benchmark(job, load, f"OpenVINO {version('openvino')}")
