from stages.lib.core.job import Job, run
from stages.lib.graph.chain import Chain
from stages.lib.graph.io import size_bytes
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.scoring import score


def main(job: Job) -> None:
    path = job.artifact_folder / "model.onnx"
    chain, body = Chain.load(job.artifact_folder), Session(path)
    score(job, Samples.of(job, "holdout"), lambda sample: chain.run(body, sample.feeds), size_bytes=size_bytes(path))


if __name__ == "__main__":
    run(main)
