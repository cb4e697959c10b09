"""What the default INT8 recipe must reach on real models, and how that is measured."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from stages.lib.declare.notices import SMALL_LOSS, SMALL_SHARE
from stages.lib.graph import io
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import Comparison
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.targets.quantize.optimizer_check import exact_session

METRICS = {
    "yolov5n_raw_416": "map",
    "yolov5n_320": "map",
    "deimv2_atto_opset18_raw": "map",
    "yolox_nano": "map",
    "nanodet_m_320": "map",
    "yolov5n_seg_640": "mask_map",
    "yolo11n_pose_640": "keypoint_map",
    "simplepose_nano_256x192": "keypoint_map",
    "deeplab_v3_257": "miou",
    "selfie_seg_144x256": "miou",
    "efficientnet_lite0_224": "top1",
    "mobilenetv1_025_128": "top1",
    "reid_retail_0288": "cosine",
    "realesr_animevideov3_x4_128": "psnr_db",
}
LEAST_PSNR = 43.0
TIMED_SECONDS, FEWEST_ROUNDS = 2.0, 7

Run = Callable[[Arrays], Arrays]


def least_score(metric: str, float_score: float) -> float:
    return LEAST_PSNR if metric == "psnr_db" else float_score - max(SMALL_LOSS, SMALL_SHARE * float_score)


def runner(path: Path, outputs: Sequence[str], exact_sums: bool = False) -> Run:
    """On one thread of the file's own runtime. With `exact_sums`, no INT8 kernel of ONNX Runtime saturates."""
    if path.suffix == ".onnx":
        return (exact_session(io.load(path)) if exact_sums else Session(path)).run
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1}
    compiled = openvino.Core().compile_model(path, "CPU", options | {"ENABLE_CPU_PINNING": False})
    request = compiled.create_infer_request()
    return lambda feeds: dict(zip(outputs, request.infer(feeds).to_tuple(), strict=True))


def score(job: Job, run: Run, metric: str) -> float:
    """On the holdout. A cosine is given times 100."""
    samples = Samples.of(job, "holdout")
    comparison = Comparison(job.task, samples, labelled=True)
    labelled = any(each.name == metric and each.needs_labels for each in job.task.metrics)
    exact = None if labelled else Session(job.graph_folder / "model.onnx")
    for sample in ordered_map(samples.load, range(len(samples))):
        outputs = run(sample.feeds)
        comparison.add(sample, exact.run(sample.feeds) if exact else outputs, outputs)
    return comparison.metrics()[metric] * (100 if metric == "cosine" else 1)


def speeds(job: Job, exact: Run, others: Mapping[str, Run]) -> dict[str, float]:
    """As multiples of float's: the median over rounds in which they take turns, by the process's CPU time."""
    feeds = Samples.of(job, "holdout").load(0).feeds

    def seconds(run: Run) -> float:
        started = time.process_time()
        run(feeds)
        return time.process_time() - started

    rounds: list[list[float]] = []
    while len(rounds) <= FEWEST_ROUNDS or sum(map(sum, rounds[1:])) < TIMED_SECONDS:
        rounds.append([seconds(run) for run in (exact, *others.values())])
    return {
        name: statistics.median(times[0] / times[column] for times in rounds[1:])
        for column, name in enumerate(others, 1)
    }
