"""The first of three steps that score a predictor in another toolchain: preprocesses the holdout, and runs the head."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.baseline import Baseline
from stages.lib.scoring.predict import SEQUENCE
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import progress
from stages.lib.step.files import FOLLOWS, read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.lib.step.predictor import Arrays


def main(job: Job) -> None:
    samples, chain, store = holdout(job), Chain.load(job.artifact_folder), SampleStore(job.work)
    provenance = read_json(job.artifact_folder / "provenance.json")
    baseline = Baseline(job, samples)
    if samples.loops:
        write_json(
            job.work / SEQUENCE, {"loops": samples.loops, "follow": [FOLLOWS in each for each in samples.entries]}
        )

    def write(index: int) -> None:
        store.write("inputs", index, body_inputs(baseline.sample(index), samples, chain, provenance))

    for _ in progress(ordered_map(write, range(len(samples))), len(samples), "preprocessing"):
        pass


def holdout(job: Job) -> Samples:
    """A target whose predictor is slow has the setting `holdout_samples`."""
    return Samples.of(job, "holdout", job.settings.get("holdout_samples"))


def body_inputs(sample: Sample, samples: Samples, chain: Chain, provenance: Mapping[str, Any]) -> Arrays:
    """What a predictor is given for one sample."""
    values = chain.head.run(sample.feeds) if chain.head else sample.feeds
    for name, array in values.items() if chain.head else ():
        if not np.isfinite(array).all():
            raise UserError(f"{sample.name} gives NaN or infinity in {name!r}. Remove it, or fix the preprocessing.")
    return values | samples.pixels_for(sample, provenance)
