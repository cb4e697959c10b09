"""`evaluate-coreml`, first step: preprocesses the holdout, and runs the head."""

from stages.lib.core.console import warn
from stages.lib.core.files import read_json, sha256
from stages.lib.core.job import Job, run
from stages.lib.graph.chain import Chain
from stages.lib.samples.samples import Samples
from stages.targets.coreml.features import Features
from stages.targets.coreml.handoff import Handoff
from stages.targets.coreml.inputs import package_inputs
from stages.targets.coreml.settings import CoremlSettings


def main(job: Job) -> None:
    provenance = read_json(job.artifact_folder / "provenance.json")
    for name, built in provenance["files"].items():
        if (path := job.artifact_folder / name).is_file() and sha256(path) != built:
            warn(f"{path} has changed since it was built, and is scored as it is. `dvc checkout --force` restores it.")
    features = Features.from_json(provenance["features"])
    handoff, chain = Handoff(job.work), Chain.load(job.artifact_folder)
    handoff.write_features(features)
    samples = Samples.of(job, "holdout", CoremlSettings.of(job).holdout_samples)
    for sample in samples:
        handoff.write("inputs", sample.index, package_inputs(sample, samples, chain, features)[1])


if __name__ == "__main__":
    run(main)
