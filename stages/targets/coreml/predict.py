"""`evaluate-coreml`, second step: runs the saved package, in Core ML on macOS and in the MIL interpreter elsewhere."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.lib.scoring.predict import predict_holdout
from stages.lib.step.console import say
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.targets.coreml.features import PACKAGE, Arrays
from stages.targets.coreml.interpreter import Interpreter
from stages.targets.coreml.package import check_platform, read_spec, run_nms
from stages.targets.coreml.predictor import CoremlPredictor, PackagePredictor


class InterpretedPredictor(PackagePredictor):
    runtime = "mil-interpreter"
    thread_safe = True

    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        super().__init__(folder, provenance, threads)
        self._interpreter = Interpreter.of_package(folder / PACKAGE)
        self._later_stages = read_spec(folder / PACKAGE).pipeline.models[1:]

    def run_package(self, feeds: Arrays) -> Mapping[str, Any]:
        results = self._interpreter.run(feeds)
        for stage in self._later_stages:
            results = run_nms(stage, results)
        return results


def main(job: Job) -> None:
    check_platform()
    # An export's known outputs are what Core ML is checked against, so they never come from Core ML itself.
    on_mac = sys.platform == "darwin" and job.stage != "export-folder"
    if sys.platform != "darwin":
        say("Core ML itself runs only on macOS, so the package is run by edgekiln's MIL interpreter.")
    provenance = read_json(job.artifact_folder / "provenance.json")
    with (CoremlPredictor if on_mac else InterpretedPredictor)(job.artifact_folder, provenance) as predictor:
        predict_holdout(job, predictor)
