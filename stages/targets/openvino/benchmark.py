"""benchmark-openvino@NAME: times OpenVINO alone, without a head or a tail, beside the same body in float32."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from stages.lib.core.files import read_json
from stages.lib.core.job import Job, run
from stages.lib.scoring.store import SampleStore
from stages.lib.timing.speed import write_speed
from stages.targets.openvino.predictor import OpenvinoPredictor
from stages.targets.openvino.settings import OpenvinoSettings


def main(job: Job) -> None:
    precision, checks = OpenvinoSettings.of(job).precision, Path("build/openvino", job.name)
    inputs = SampleStore(checks).read("inputs", 0)

    def loaded(folder: Path) -> Callable[[], object]:
        predictor = OpenvinoPredictor(folder, read_json(folder / "provenance.json"))
        predictor.predict(inputs)
        return lambda: predictor.request.infer(share_outputs=True)

    source = None if precision == "fp32" else loaded(checks / "float")
    runtime = f"OpenVINO {version('openvino')}"
    write_speed(job, loaded(job.artifact_folder), source, runtime, should_gain=precision == "int8")


if __name__ == "__main__":
    run(main)
