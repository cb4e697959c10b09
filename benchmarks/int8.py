"""The default INT8 recipe beside ONNX Runtime's advice and NNCF: score, speed, size and the cost of building."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import REPOSITORY, measure, print_table
from benchmarks.int8_plot import draw
from benchmarks.int8_scores import GOALS, median_seconds, score
from stages.lib.core.files import read_json, write_json
from stages.lib.core.job import Job
from stages.lib.samples.samples import Samples
from tests.support.project import Project
from tests.support.zoo import add_zoo_model, model_path

PEERS = ("advice", "nncf")
Row = dict[str, Any]


def _nncf_python(work: Path) -> Path:
    python, uv = work / "nncf/bin/python", [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, work / "nncf"], check=True)
    lock = REPOSITORY / "benchmarks/nncf/requirements.txt"
    subprocess.run([*uv, "pip", "install", "--python", python, "--require-hashes", "-r", lock], check=True)
    return python


class Contest:
    """One model's project. What it has built and scored stays in `results.json`, so a stopped run can go on."""

    def __init__(self, work: Path, name: str, seeds: int) -> None:
        self.work, self.name, self.project = work, name, Project(work / name)
        self.ours = [f"seed{seed}" for seed in range(seeds)]
        model = add_zoo_model(self.project, name)
        models = {target: model | {"seed": seed} for seed, target in enumerate(self.ours)}
        self.project.write_params({"models": models, "quantize": {target: {"model": target} for target in models}})
        self.project.run_stages("plan@seed0", "prepare@seed0")
        self.job = Job.load(self.project.root / "build/config/evaluate/seed0.json", work)
        self.source = self.project.root / self.job.graph_folder / "model.onnx"
        self._file = self.project.root / "results.json"
        self.results: dict[str, Row] = read_json(self._file) if self._file.exists() else {}

    def artifact(self, contender: str) -> Path:
        return self.project.root / "built/out/artifacts" / contender / "model.onnx"

    def build(self, contender: str, peer_samples: int) -> None:
        if contender in PEERS:
            python = _nncf_python(self.work) if contender == "nncf" else sys.executable
            self.artifact(contender).parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as feeds:
                for sample in Samples.of(self.job, "calibration", peer_samples):
                    np.savez(Path(feeds, f"{sample.index:05}.npz"), allow_pickle=False, **sample.feeds)
                arguments = contender, self.source, feeds, self.artifact(contender)
                usage = measure("-m", "benchmarks.int8_peers", *arguments, python=python)
        else:
            self.project.run_stages(*(f"{stage}@{contender}" for stage in ("plan", "prepare", "calibrate")))
            usage = measure(
                "-m",
                "stages.targets.quantize.build",
                f"build/config/quantize/{contender}.json",
                "built",
                cwd=Path.cwd(),
            )
        size = self.artifact(contender).stat().st_size / model_path(self.name).stat().st_size
        self._record(contender, {"cpu_seconds": usage.cpu_seconds, "peak_mb": usage.peak_mb, "size": size})

    def _record(self, contender: str, figures: Row) -> None:
        self.results.setdefault(contender, {}).update(figures)
        write_json(self._file, self.results)

    def run(self, peers: Sequence[str], peer_samples: int) -> Row:
        contenders = [*self.ours, *peers]
        with contextlib.chdir(self.project.root):
            for contender in contenders:
                if contender not in self.results:
                    self.build(contender, peer_samples)
            unscored = {name: self.artifact(name) for name in contenders if "score" not in self.results[name]}
            for contender, figures in score(self.job, unscored, GOALS[self.name].metric).items():
                self._record(contender, figures)
            timed = {"ours": "seed0"} | {peer: peer for peer in peers}
            floats, *seconds = median_seconds(self.job, [self.source, *map(self.artifact, timed.values())])
        seeds = [self.results[name] for name in self.ours]
        ours = {key: statistics.mean(seed[key] for seed in seeds) for key in seeds[0]}
        found = {"ours": ours | {"seeds": [seed["score"] for seed in seeds]}} | {p: self.results[p] for p in peers}
        return {name: found[name] | {"speed": floats / taken} for name, taken in zip(timed, seconds, strict=True)}


def _cell(row: Row) -> str:
    exact = f" ({row['exact_score']:.1f})" if round(row["exact_score"], 1) != round(row["score"], 1) else ""
    return f"{row['score']:.1f}{exact} / {row['speed']:.2f}"


def _print(results: dict[str, Row], peers: Sequence[str]) -> None:
    print("Score / speed as a multiple of float. In brackets: the score where no kernel saturates, as with VNNI.\n")
    rows = [
        (name, f"{found['ours']['float']:.1f}" if "float" in found["ours"] else "", *map(_cell, found.values()))
        for name, found in results.items()
    ]
    print_table(["Model", "Float", "edgekiln", *({"advice": "ORT's advice", "nncf": "NNCF"}[p] for p in peers)], rows)
    rows = []
    for name, found in results.items():
        ours, goal = found["ours"], GOALS[name]
        scores = ", ".join(f"{value:.2f}" for value in ours["seeds"])
        ratio = ours["speed"] / found["advice"]["speed"]
        costs = f"{ours['size']:.2f}", f"{ours['cpu_seconds']:.0f}", f"{ours['peak_mb']:.0f}"
        rows.append((name, scores, f"{goal.least(ours.get('float', 0)):.2f}", f"{ratio:.2f}", str(goal.speed), *costs))
    print()
    header = ["Score by seed", "Goal", "Speed over the advice's", "Goal", "Size over float's", "CPU seconds", "Peak MB"]
    print_table(["Model", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--seeds", type=int, default=3, help="calibration seeds for edgekiln; the peers take the first")
    parser.add_argument("--peer-samples", type=int, default=256, help="calibration images for the peers")
    parser.add_argument("--no-nncf", action="store_true")
    parser.add_argument("--work", type=Path, help="keep builds and scores here, and reuse those that it holds")
    parser.add_argument("--plot", type=Path, help="draw score against speed, such as docs/int8.png")
    arguments = parser.parse_args()
    peers = PEERS[:1] if arguments.no_nncf else PEERS
    with tempfile.TemporaryDirectory() as folder:
        work = (arguments.work or Path(folder)).resolve()
        contests = (Contest(work, name, arguments.seeds) for name in arguments.models)
        results = {contest.name: contest.run(peers, arguments.peer_samples) for contest in contests}
    _print(results, peers)
    if arguments.plot:
        draw(results, arguments.plot)


if __name__ == "__main__":
    main()
