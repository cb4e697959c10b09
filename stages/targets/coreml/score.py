"""`evaluate-coreml`, last step: runs the tail on the package's outputs, and scores them."""

from stages.lib.core.job import Job, run
from stages.lib.graph.chain import Chain
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.scoring import score
from stages.targets.coreml.features import Arrays
from stages.targets.coreml.handoff import PACKAGE, Handoff
from stages.targets.coreml.settings import CoremlSettings


def main(job: Job) -> None:
    handoff, chain = Handoff(job.work), Chain.load(job.artifact_folder)
    outputs = handoff.read_features().outputs

    def source_outputs(sample: Sample) -> Arrays:
        results = handoff.read("outputs", sample.index)
        return chain.after(sample.feeds, {output.tensor: output.to_tensor(results[output.name]) for output in outputs})

    size = sum(path.stat().st_size for path in (job.artifact_folder / PACKAGE).rglob("*") if path.is_file())
    samples = Samples.of(job, "holdout", CoremlSettings.of(job).holdout_samples)
    score(job, samples, source_outputs, size_bytes=size, extra={"runtime": handoff.runtime.read_text()})


if __name__ == "__main__":
    run(main)
