"""What edgekiln adds to the work itself: in a whole build, in a stage with nothing to compute, and in scoring."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.build import example_params
from benchmarks.common import REPOSITORY, measure, print_table
from edgekiln.run.memo import MEMOS
from edgekiln.toolchain.engine import required_engine
from edgekiln.toolchain.spec import Toolchain
from tests.host.team import at
from tests.support.models import classifier
from tests.support.project import Project
from tests.support.zoo import add_zoo_model

MODEL = "yolov5n_320"
FIRST_RELEASE = "0ffce1417093f62757880b050148b3a321c575c0"
METHODS = ("auto", "minmax", "percentile", "entropy", "mse")
Row = list[str]


def _seconds(project: Project, *command: str) -> float:
    started = time.perf_counter()
    project.run(*command)
    return time.perf_counter() - started


def _ours(project: Project, *arguments: str) -> float:
    return _seconds(project, sys.executable, "-m", *arguments)


def _row(title: str, ours: Callable[[], float], peer: Callable[[], float], repeats: int) -> Row:
    pairs = [(ours(), peer()) for _ in range(repeats)]
    seconds = (f"{statistics.median(side):.2f}" for side in zip(*pairs, strict=True))
    return [title, *seconds, f"{statistics.median(one / other for one, other in pairs):.2f}"]


def _project(root: Path, images: int | None, targets: dict[str, Any]) -> Project:
    project = Project(root)
    model = add_zoo_model(project, MODEL, samples=images, holdout_samples=images)
    project.write_params({"models": {"net": model}, "quantize": targets})
    project.init_dvc()
    project.edgekiln("toolchain", "build")
    return project


def _whole_build(root: Path, images: int | None, repeats: int) -> list[Row]:
    project = _project(root, images, {"int8": {"model": "net"}})

    def build(*program: str) -> float:
        for folder in ("build", "artifacts", "metrics", ".dvc/cache/runs"):
            shutil.rmtree(root / folder, ignore_errors=True)
        (root / "dvc.lock").unlink(missing_ok=True)
        return _ours(project, *program)

    def quantizer() -> float:
        return measure("-m", "benchmarks.overheads_peers", "quantizer", cwd=root).seconds

    return [
        _row(f"A scored build by `{name}`, beside ONNX Runtime's quantizer", run, quantizer, repeats)
        for name, run in {
            "edgekiln build": lambda: build("edgekiln", "build"),
            "dvc repro": lambda: build("dvc", "repro"),
        }.items()
    ]


def _idle_stage(root: Path, images: int | None, repeats: int) -> list[Row]:
    project = Project(root)
    project.write_params({"models": {"net": {"onnx": project.add_model("data/net.onnx", classifier())}}})
    project.init_dvc()
    project.edgekiln("build", "prepare")
    engine, image = required_engine("This benchmark").program, Toolchain.named(root, "onnx").tag
    bare = [engine, "run", "--rm", "--network=none", "--env=ORT_DISABLE_TELEMETRY=1", image]
    return [
        _row(
            "`prepare` on seven nodes, beside `import onnxruntime` in the same image",
            lambda: _ours(project, "edgekiln", "run", "prepare", "net"),
            lambda: _seconds(project, *bare, "python", "-c", "import onnxruntime"),
            5 * repeats,
        )
    ]


def _five_targets(root: Path, images: int | None, repeats: int) -> list[Row]:
    project = _project(root, images, {method: {"model": "net", "method": method} for method in METHODS})
    project.edgekiln("build", *(f"quantize@{method}" for method in METHODS))
    unscored = (root / "dvc.lock").read_bytes()

    def score() -> float:
        for folder in (MEMOS, ".dvc/cache/runs", "metrics"):
            shutil.rmtree(root / folder, ignore_errors=True)
        # Otherwise the scores would be restored from the cache, by their hashes in it.
        (root / "dvc.lock").write_bytes(unscored)
        return _ours(project, "edgekiln", "build", "evaluate")

    def infer() -> float:
        return float(measure("-m", "benchmarks.overheads_peers", "inference", cwd=root).output)

    return [_row("Scoring five INT8 targets, beside running float and each of them once", score, infer, repeats)]


def _nothing_to_do(root: Path, images: int | None, repeats: int) -> list[Row]:
    """Each release starts and builds a project of its own from the same files. The first one's code comes from git."""
    sources, first = Project(root / "sources"), root / "release"
    model = add_zoo_model(sources, MODEL)
    first.mkdir()
    subprocess.run(
        ["tar", "-x", "-C", first],
        input=subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=REPOSITORY),
        check=True,
    )

    def built(name: str, code: Path, many: bool) -> Callable[[], float]:
        env = {"PYTHONPATH": str(code / "src"), "EDGEKILN_RUNTIME": "local"}
        sources.edgekiln("init", root / name, "--model", model["onnx"], "--images", model["images"], env=env)
        project = at(root / name)
        if many:
            project.write_params({"coreml": {}, "hailo": {}, "gates": {}} | example_params(project, zoo=False))
        project.edgekiln("build", env=env)
        project.dvc("repro", env=env)
        return lambda: _seconds(project, sys.executable, "-m", "dvc", "repro")

    return [
        _row(
            f"`dvc repro` with nothing to do for {what}, beside release 0.1's",
            built(f"now-{many}", REPOSITORY, many),
            built(f"then-{many}", first, many),
            3 * repeats,
        )
        for what, many in (("what `init` writes", False), ("18 targets", True))
    ]


CASES = {"build": _whole_build, "idle": _nothing_to_do, "stage": _idle_stage, "scoring": _five_targets}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--images", type=int, help="fewer than the 256 calibration and 302 holdout images")
    args = parser.parse_args()
    rows = []
    for name in args.only or CASES:
        with tempfile.TemporaryDirectory() as folder:
            rows += CASES[name](Path(folder, "project"), args.images, args.repeats)
    print_table(["Overhead", "edgekiln (s)", "Peer (s)", "Ratio"], rows)


if __name__ == "__main__":
    main()
