"""The `evaluate` stage beside the bare inference of its two models, and its memory as the holdout grows."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.common import measure, print_table
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import Comparison
from stages.lib.scoring.evaluate import main as evaluate
from stages.lib.step.console import say
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.tasks.detection.average_precision import Matches
from stages.tasks.segmentation.scorer import IouSums

MODELS = (
    "yolov5n_320",
    "yolov5n_raw_416",
    "deimv2_atto_opset18_raw",
    "efficientnet_lite0_224",
    "realesr_animevideov3_x4_128",
    "yolox_nano",
    "nanodet_m_320",
    "yolov5n_seg_640",
    "yolo11n_pose_640",
    "simplepose_nano_256x192",
    "deeplab_v3_257",
    "selfie_seg_144x256",
    "reid_retail_0288",
)
JOB = Path("build/config/evaluate/int8.json")


def _infer(job: Job) -> None:
    """Both models, as many times and on as many threads, with one image that is decoded once."""
    samples = Samples.of(job, "holdout")
    feeds = samples.load(0).feeds
    sessions = [Session(folder / "model.onnx") for folder in (job.graph_folder, job.artifact_folder)]
    for _ in ordered_map(lambda _: [session.run(feeds) for session in sessions], range(len(samples))):
        pass


CONTENDERS = {"evaluate": evaluate, "inference": _infer}


def _time_margins() -> list[float]:
    """Collects the CPU time of each call that only the margin needs."""
    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started, result = time.process_time(), function(*arguments)
            spent.append(time.process_time() - started)
            return result

        return call

    for owner, name in ((Comparison, "margin"), (Matches, "of"), (IouSums, "add")):
        setattr(owner, name, timed(getattr(owner, name)))
    return spent


def _run(contender: str, root: Path) -> tuple[float, float, float, float]:
    usage = measure("-m", "benchmarks.evaluation", "--only", contender, cwd=root)
    seconds, cpu_seconds, margin_seconds = map(float, usage.output.split())
    return seconds, cpu_seconds, usage.peak_mb, margin_seconds / cpu_seconds


def _compare(name: str, repeats: int, growth: int, images: int) -> list[object]:
    from tests.support.project import Project
    from tests.support.zoo import add_zoo_model

    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder, "project"))
        target = {"model": "net"}
        project.write_params(
            {
                "models": {"net": add_zoo_model(project, name, samples=8, holdout_samples=images)},
                "quantize": {"int8": target},
            }
        )
        project.build(skip=("evaluate", "benchmark"))
        pairs = [[_run(contender, project.root) for contender in CONTENDERS] for _ in range(repeats)]

        holdout = project.root / "build/models/net/plan/holdout.json"
        plan = read_json(holdout)
        write_json(holdout, plan | {"samples": plan["samples"] * growth})
        grown = f"{_run('evaluate', project.root)[2]:.0f}" if growth > 1 else "-"

    seconds = (f"{statistics.median(pair[side][0] for pair in pairs):.1f}" for side in (0, 1))
    ratios = (f"{statistics.median(ours[clock] / bare[clock] for ours, bare in pairs):.2f}" for clock in (0, 1))
    return [
        name,
        len(plan["samples"]),
        *seconds,
        *ratios,
        f"{statistics.median(ours[3] for ours, _ in pairs):.1%}",
        f"{statistics.median(ours[2] for ours, _ in pairs):.0f}",
        grown,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--growth", type=int, default=10, help="how many times to go round the holdout, for memory")
    parser.add_argument("--images", type=int, default=1000, help="the most holdout images to use")
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        spent = _time_margins()
        started, used = time.perf_counter(), time.process_time()
        CONTENDERS[args.only](Job.load(JOB, Path("scratch")))
        print(time.perf_counter() - started, time.process_time() - used, sum(spent))
        return
    header = ["Model", "Images", "evaluate (s)", "Inference (s)", "Ratio", "CPU time ratio", "Margin", "Peak (MB)"]
    rows = []
    for name in args.models:
        rows.append(_compare(name, args.repeats, args.growth, args.images))
        say(f"measured: {rows[-1]}")
    print_table([*header, f"With {args.growth}x the images (MB)"], rows)


if __name__ == "__main__":
    main()
