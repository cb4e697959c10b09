"""The second step: runs the predictor on what `feed` wrote. It needs only numpy, on Python 3.10 or later.

A target that scores with an emulator in place of its predictor has a step of its own, which calls `predict_holdout`.
"""

from collections.abc import Iterator

from stages.lib.declare.plugins import target_module
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import progress
from stages.lib.step.feedback import Feedback
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, Predictor

SUMMARY, SEQUENCE = "predicted.json", "sequence.json"


def main(job: Job) -> None:
    with open_predictor(job) as predictor:
        predict_holdout(job, predictor)


def open_predictor(job: Job) -> Predictor:
    provenance = read_json(job.artifact_folder / "provenance.json")
    return target_module(provenance["stage"], "predictor").PREDICTOR(job.artifact_folder, provenance)


def predict_holdout(job: Job, predictor: Predictor) -> None:
    store = SampleStore(job.work)
    indices = store.indices("inputs")
    inputs = (store.take("inputs", index) for index in indices)
    if (job.work / SEQUENCE).exists():
        sequence = read_json(job.work / SEQUENCE)
        results: Iterator[Arrays] = map(Feedback(predictor.predict, sequence["loops"]), inputs, sequence["follow"])
    else:
        results = predictor.predict_all(inputs)
    for index, outputs in enumerate(progress(results, len(indices), f"running {job.name}")):
        store.write("outputs", index, outputs)
    write_json(job.work / SUMMARY, {"files": predictor.files, "metrics": predictor.metrics()})
