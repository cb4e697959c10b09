"""Feeds, runs and scores in one step, for a predictor that runs in the onnx toolchain."""

import contextlib
import threading

from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Sample
from stages.lib.scoring.feed import body_inputs, holdout
from stages.lib.scoring.predict import open_predictor
from stages.lib.scoring.score import score_body
from stages.lib.step.feedback import Feedback
from stages.lib.step.files import FOLLOWS
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays


def main(job: Job) -> None:
    samples, chain = holdout(job), Chain.load(job.artifact_folder)
    with open_predictor(job) as predictor:
        turn = contextlib.nullcontext() if predictor.thread_safe else threading.Lock()
        predict = Feedback(predictor.predict, samples.loops)

        def run_body(sample: Sample) -> Arrays:
            inputs = body_inputs(sample, samples, chain, predictor.provenance)
            with turn:
                return predict(inputs, FOLLOWS in sample.entry)

        score_body(job, samples, chain, run_body, predictor.files, predictor.metrics())
