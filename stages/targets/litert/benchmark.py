"""benchmark-litert@NAME: times the interpreter alone, without a head or a tail, beside the same body in float32."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from stages.lib.core.files import read_json
from stages.lib.core.job import Job, run
from stages.lib.scoring.store import SampleStore
from stages.lib.timing.speed import write_speed
from stages.targets.litert.predictor import LitertPredictor
from stages.targets.litert.settings import LitertSettings


def main(job: Job) -> None:
    precision, checks = LitertSettings.of(job).precision, Path("build/litert", job.name)
    inputs = SampleStore(checks).read("inputs", 0)

    def loaded(folder: Path) -> Callable[[], None]:
        predictor = LitertPredictor(folder, read_json(folder / "provenance.json"))
        predictor.set_inputs(inputs)
        return predictor.interpreter.invoke

    source = None if precision == "fp32" else loaded(checks / "float")
    runtime = f"LiteRT {version('ai-edge-litert')}"
    write_speed(job, loaded(job.artifact_folder), source, runtime, should_gain=precision == "int8")


if __name__ == "__main__":
    run(main)
