"""The peers of `benchmarks.overheads`. Each runs in a built project, in a process of its own."""

import logging
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.int8.peers import advice
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map

JOB = Job.load(Path("build/config/calibrate/net.json"), Path())
FLOAT = JOB.graph_folder / "model.onnx"


def quantizer() -> None:
    """ONNX Runtime's pre-processing and quantizer, on the same images through the same loader."""
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        advice(JOB.graph_folder, [sample.feeds for sample in Samples.of(JOB, "calibration")], (), Path(folder))


def inference() -> None:
    """Prints the seconds that the models take, on as many threads as scoring has, for an image that is decoded."""
    samples = Samples.of(JOB, "holdout")
    feeds = [samples.load(0).feeds] * len(samples)
    started = time.perf_counter()
    for model in (FLOAT, *Path("artifacts").glob("*/model.onnx")):
        for _ in ordered_map(Session(model).run, feeds):
            pass
    print(time.perf_counter() - started)


if __name__ == "__main__":
    {"quantizer": quantizer, "inference": inference}[sys.argv[1]]()
