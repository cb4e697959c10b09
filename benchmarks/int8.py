"""The default INT8 recipe beside ONNX Runtime's advice and NNCF on OpenVINO: score, speed and the cost of building."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import REPOSITORY, Usage, measure, print_table
from benchmarks.int8_plot import STYLES, draw
from benchmarks.int8_scores import METRICS, Run, least_score, runner, score, speeds
from stages.lib.samples.samples import Samples
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from tests.support.project import Project
from tests.support.zoo import add_zoo_model, model_path

PEERS = ("advice", "nncf")
Row = dict[str, Any]


@cache
def _nncf_python(work: Path) -> Path:
    """Its environment also lends OpenVINO to this process."""
    python, uv = work / "nncf/bin/python", [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, work / "nncf"], check=True)
    lock = REPOSITORY / "benchmarks/nncf/requirements.txt"
    subprocess.run([*uv, "pip", "install", "--python", python, "--no-deps", "--require-hashes", "-r", lock], check=True)
    sys.path += map(str, work.glob("nncf/lib/python*/site-packages"))
    return python


class Contest:
    """One model's project. What it has built and measured stays in `results.json`, so a stopped run can go on."""

    def __init__(self, work: Path, name: str, seeds: int, samples: int) -> None:
        self.work, self.name, self.project = work, name, Project(work / name)
        self.ours = [f"seed{seed}" for seed in range(seeds)]
        model = add_zoo_model(self.project, name, samples=samples)
        models = {target: model | {"seed": seed} for seed, target in enumerate(self.ours)}
        self.project.write_params({"models": models, "quantize": {target: {"model": target} for target in models}})
        self._file = self.project.root / "results.json"
        self.results: dict[str, Row] = read_json(self._file) if self._file.exists() else {}
        self.project.run_stages(*(() if self.results else ("plan@seed0", "prepare@seed0")))
        self.job = Job.load(self.project.root / "build/config/evaluate/seed0.json", work)
        self.source = self.project.root / self.job.graph_folder / "model.onnx"

    def artifact(self, contender: str) -> Path:
        file = "model.xml" if contender == "nncf" else "model.onnx"
        return self.source if contender == "float" else self.project.root / "built/out/artifacts" / contender / file

    def _runner(self, contender: str, exact_sums: bool = False) -> Run:
        if contender == "nncf":
            _nncf_python(self.work)
        outputs = [output["name"] for output in read_json(self.source.with_name("interface.json"))["outputs"]]
        return runner(self.artifact(contender), outputs, exact_sums)

    def _build_peer(self, peer: str) -> Usage:
        python = _nncf_python(self.work) if peer == "nncf" else sys.executable
        self.artifact(peer).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as feeds:
            for sample in Samples.of(self.job, "calibration"):
                np.savez(Path(feeds, f"{sample.index:05}.npz"), allow_pickle=False, **sample.feeds)
            return measure("-m", "benchmarks.int8_peers", peer, self.source, feeds, self.artifact(peer), python=python)

    def _build_ours(self, target: str) -> Usage:
        if not (self.project.root / f"build/models/{target}/statistics").exists():
            self.project.run_stages(*(f"{stage}@{target}" for stage in ("plan", "prepare", "calibrate")))
        job = f"build/config/quantize/{target}.json"
        return measure("-m", "stages.step", "stages.targets.quantize.build", job, "built", cwd=self.project.root)

    def _record(self, contender: str, figures: Row) -> None:
        self.results.setdefault(contender, {}).update(figures)
        write_json(self._file, self.results)

    def enter(self, contender: str) -> None:
        """Builds and scores it. The advice gets exact sums, as a CPU with VNNI gives them."""
        if contender != "float" and contender not in self.results:
            usage = self._build_peer(contender) if contender in PEERS else self._build_ours(contender)
            size = self.artifact(contender).stat().st_size / model_path(self.name).stat().st_size
            self._record(contender, {"cpu_seconds": usage.cpu_seconds, "peak_mb": usage.peak_mb, "size": size})
        metric = METRICS[self.name]
        if contender == "float" and metric in ("cosine", "psnr_db"):
            self._record(contender, {"score": 100 if metric == "cosine" else None})
        elif "score" not in self.results.get(contender, {}):
            self._record(contender, {"score": score(self.job, self._runner(contender, contender == "advice"), metric)})

    def run(self, peers: Sequence[str]) -> Row:
        timed = {"ours": "seed0"} | {peer: peer for peer in peers}
        with contextlib.chdir(self.project.root):
            for contender in ("float", *self.ours, *peers):
                self.enter(contender)
            if not all("speed" in self.results[contender] for contender in timed.values()):
                runs = {contender: self._runner(contender) for contender in timed.values()}
                for contender, speed in speeds(self.job, self._runner("float"), runs).items():
                    self._record(contender, {"speed": speed})
        found = {name: self.results[contender] for name, contender in timed.items()}
        scores = [self.results[name]["score"] for name in self.ours]
        ours = {"score": statistics.mean(scores), "seeds": scores, "float": self.results["float"]["score"]}
        return found | {"ours": found["ours"] | ours}


def _print(results: dict[str, Row], peers: Sequence[str]) -> None:
    print("Score / speed as a multiple of the float model's under ONNX Runtime.\n")
    rows = []
    for name, found in results.items():
        cells = (f"{row['score']:.1f} / {row['speed']:.2f}" for row in found.values())
        rows.append(
            [name, f"`{METRICS[name]}`", f"{found['ours']['float']:.1f}" if found["ours"]["float"] else "", *cells]
        )
    print_table(["Model", "Metric", "Float", *(STYLES[name][0] for name in ("ours", *peers))], rows)
    if "advice" not in peers:
        return
    rows, ratios = [], []
    for name, found in results.items():
        ours = found["ours"]
        ratios.append(ours["speed"] / found["advice"]["speed"])
        scores = (
            ", ".join(f"{value:.2f}" for value in ours["seeds"]),
            f"{least_score(METRICS[name], ours['float']):.2f}",
        )
        costs = f"{ours['size']:.2f}", f"{ours['cpu_seconds']:.0f}", f"{ours['peak_mb']:.0f}"
        rows.append([name, *scores, f"{ratios[-1]:.2f}", *costs])
    print()
    header = ["Score by seed", "Goal", "Speed over the advice's", "Size over float's", "CPU seconds", "Peak MB"]
    print_table(["Model", *header], rows)
    print(f"Over the advice's speed: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=METRICS, default=list(METRICS))
    parser.add_argument("--seeds", type=int, default=3, help="calibration seeds for edgekiln; the peers take the first")
    parser.add_argument("--samples", type=int, default=256, help="calibration images, the same for all")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--work", type=Path, help="keep builds and figures here, and reuse those that it holds")
    parser.add_argument("--plot", type=Path, help="draw score against speed, such as docs/int8.png")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = (arguments.work or Path(folder)).resolve()
        contests = (Contest(work, name, arguments.seeds, arguments.samples) for name in arguments.models)
        results = {contest.name: contest.run(arguments.peers) for contest in contests}
    _print(results, arguments.peers)
    if arguments.plot:
        draw(results, arguments.plot)


if __name__ == "__main__":
    main()
