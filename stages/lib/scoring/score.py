"""The third step: takes what the predictor gave through the tail, and scores it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stages.lib.declare.notices import Doubt
from stages.lib.graph import io
from stages.lib.graph.chain import Chain
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.feed import holdout
from stages.lib.scoring.predict import SUMMARY
from stages.lib.scoring.scoring import score
from stages.lib.scoring.store import SampleStore
from stages.lib.step.files import read_json, sha256
from stages.lib.step.job import Job, run
from stages.lib.step.predictor import Arrays


def main(job: Job) -> None:
    store, summary = SampleStore(job.work), read_json(job.work / SUMMARY)
    chain = Chain.load(job.artifact_folder)
    score_body(job, holdout(job), chain, lambda sample: store.read("outputs", sample.index), **summary)


def score_body(
    job: Job,
    samples: Samples,
    chain: Chain,
    run_body: Callable[[Sample], Arrays],
    files: Iterable[str],
    metrics: dict[str, Any],
) -> None:
    """`files` and `metrics` are the predictor's."""
    folder = job.artifact_folder
    doubts = [
        Doubt("damaged", f"{path} is not the file that was built. `edgekiln build {job.name}` restores it.", voids=True)
        for name, built in read_json(folder / "provenance.json")["files"].items()
        if (path := folder / name).is_file() and sha256(path) != built
    ]
    size = sum(_size_bytes(folder / name) for name in files)

    def run_artifact(sample: Sample) -> Arrays:
        return chain.after(sample.feeds, run_body(sample))

    score(job, samples, run_artifact, size_bytes=size, extra=metrics, doubts=doubts)


def _size_bytes(path: Path) -> int:
    if path.is_dir():
        return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return io.size_bytes(path) if path.suffix == ".onnx" else path.stat().st_size


if __name__ == "__main__":
    run(main)
