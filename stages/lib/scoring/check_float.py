"""`check-float`: scores the float model on some labelled images, before time is spent on any artifact."""

from typing import Any

from stages.lib.declare.stage import FLOAT_CHECKED
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import make_scorer
from stages.lib.scoring.decoding import first_row
from stages.lib.step.console import progress, say, warn
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map

FIRST_SAMPLES = 24


def main(job: Job) -> None:
    samples = Samples.of(job, "holdout")
    scorer, session = make_scorer(job.task, samples, labelled=True), Session(job.graph_folder / "model.onnx")
    labelled = [index for index, entry in enumerate(samples.entries) if samples.plan["labels"]["key"] in entry]

    def measure(index: int) -> Any:
        sample = samples.load(index)
        outputs = first_row(session.run(sample.feeds), samples.interface["batch"])
        return scorer.measure(sample, outputs, outputs)

    # A few images can be unlucky, so a failure counts only if it holds on all of them.
    seen = 0
    for some in (labelled[:FIRST_SAMPLES], labelled[FIRST_SAMPLES:]):
        for measured in progress(ordered_map(measure, some), len(some), "checking the float model"):
            scorer.record(measured)
        seen += len(some)
        if not scorer.float_failure():
            break
    scorer.refuse_misfit()
    if (score := scorer.float_score()) is not None:
        say(f"The float model scores {job.task.score.name} {score:g} on {seen} of the labelled samples.")
    for misfit in scorer.misfits():
        warn(misfit)
    # As the host writes it for a model with no labels, so that adding labels rebuilds nothing.
    (job.out_folder(FLOAT_CHECKED.format(model=job.model)) / "none").touch()
