"""`evaluate-coreml`, second step: runs the saved package."""

import sys

from stages.lib.core.console import progress, say
from stages.lib.core.job import Job, run
from stages.lib.core.parallel import ordered_map
from stages.targets.coreml.handoff import PACKAGE, Handoff
from stages.targets.coreml.mil.interpreter import Interpreter
from stages.targets.coreml.native import Native
from stages.targets.coreml.package import check_platform


def main(job: Job) -> None:
    handoff, package = Handoff(job.work), job.artifact_folder / PACKAGE
    features = handoff.read_features()
    on_mac = sys.platform == "darwin"
    check_platform()
    if not on_mac:
        say("Core ML itself runs only on macOS, so the package is run by edgekiln's MIL interpreter.")
    runtime = Native(package, features, job.work) if on_mac else Interpreter.of_package(package)

    def predict(index: int) -> None:
        results = runtime.run(handoff.read("inputs", index))
        handoff.write("outputs", index, {output.name: results[output.name] for output in features.outputs})

    indices = handoff.indices("inputs")
    for _ in progress(ordered_map(predict, indices, 1 if on_mac else None), len(indices), f"running {job.name}"):
        pass
    handoff.runtime.write_text("coreml" if on_mac else "mil-interpreter")


if __name__ == "__main__":
    run(main)
