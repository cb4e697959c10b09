"""INT8 on LiteRT beside ai-edge-quantizer, and on OpenVINO beside NNCF: score and speed in the real runtime."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import REPOSITORY, machine, print_table
from edgekiln.run.step import FIXED_VARIABLES
from edgekiln.toolchain.local import install_locked
from stages.lib.declare.errors import UserError
from stages.lib.declare.notices import is_clear
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import Comparison
from stages.lib.scoring.store import SampleStore
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from tests.coreml.toolchains import call
from tests.support.converted import build
from tests.support.project import Project
from tests.support.zoo import MODELS, add_zoo_model

PEERS = {"litert": "ai-edge-quantizer", "openvino": "NNCF"}
SCORE_UNDER_PEER, SHARE_OF_NNCFS_SPEED, SPEED_OVER_FLOAT = 0.3, 0.95, 2
SHOULD_DOUBLE = ("efficientnet_lite0_224", "yolov5n_320", "yolov5n_raw_416")
Row = dict[str, Any]


def _peers_python(work: Path) -> Path:
    if not (work / "peers").exists():
        subprocess.run([sys.executable, "-m", "uv", "venv", "--quiet", "--python=3.11", work / "peers"], check=True)
    install_locked(Path(__file__).with_name("requirements.txt"), work / "peers")
    return work / "peers/bin/python"


def _inside(section: str, function: str, *arguments: object) -> Any:
    return call(f"benchmarks.runtimes.running:{function}", section, *arguments, toolchain=section)


class Contest:
    """One model. Each peer starts from edgekiln's float file, and calibrates on the same samples."""

    def __init__(self, root: Path, name: str, sections: list[str], samples: int, holdout: int) -> None:
        self.project, self.sections = Project(root), sections
        model = add_zoo_model(self.project, name, samples=samples, holdout_samples=holdout)
        self.project.write_params({"models": {"m": model}, **{each: {each: {"model": "m"}} for each in sections}})
        self.folders: dict[tuple[str, str], Path] = {}
        for section in sections:
            build(self.project, section, stages=["{}"], upstream=section == sections[0])
            self.folders[section, "float"] = root / "build" / section / section / "float"
            self.folders[section, "ours"] = root / "artifacts" / section
        self.job = Job.load(root / f"build/config/evaluate-{sections[0]}/{sections[0]}.json", root)

    def build_peers(self, python: Path) -> None:
        """A peer that fails, or whose file does not run, has no figures."""
        with tempfile.TemporaryDirectory() as folder:
            store = SampleStore(Path(folder))
            for sample in Samples.of(self.job, "calibration"):
                store.write("inputs", sample.index, sample.feeds)
            for section in self.sections:
                result = self.project.root / f"{section}-peer"
                command = [python, "-m", "benchmarks.runtimes.peers", section, self.folders[section, "float"]]
                done = subprocess.run(
                    [*map(str, command), folder, result],
                    cwd=REPOSITORY,
                    env=os.environ | FIXED_VARIABLES,
                    capture_output=True,
                    text=True,
                )
                try:
                    if done.returncode:
                        raise UserError(done.stderr[-400:])
                    _inside(section, "predict", result, store.read("inputs", 0))
                    self.folders[section, "peer"] = result
                except (UserError, AssertionError) as error:
                    print(f"{PEERS[section]} failed: {str(error)[-400:]}", file=sys.stderr)

    def measure(self) -> dict[str, Row]:
        samples, exact = Samples.of(self.job, "holdout"), Session(self.job.graph_folder / "model.onnx")
        scored = {key: Comparison(self.job.task, samples, labelled=True) for key in self.folders if key[1] != "float"}
        for sample in samples:
            reference = exact.run(sample.feeds)
            for key, comparison in scored.items():
                comparison.add(sample, reference, _inside(key[0], "predict", self.folders[key], sample.feeds))
        found: dict[str, Row] = {section: self._parity(section) for section in self.sections}
        for (section, who), comparison in scored.items():
            found[section][who] = self._score(comparison.metrics())
        for section, row in found.items():
            timed = {who: folder for (each, who), folder in self.folders.items() if each == section}
            floats, *seconds = _inside(section, "median_seconds", list(timed.values()), samples.load(0).feeds)
            for who, taken in zip(list(timed)[1:], seconds, strict=True):
                row[who]["speed"] = floats / taken
            row["samples"] = len(samples)
        return found

    def _score(self, metrics: dict[str, float]) -> Row:
        if self.job.task.type == "embedding":
            return {"metric": "cosine x100", "score": 100 * metrics["cosine"], "float": 100}
        name = self.job.task.metrics[0].name
        return {"metric": name, "score": metrics[name], "float": metrics.get(f"float_{name}")}

    def _parity(self, section: str) -> Row:
        record = self.project.read_json(f"build/{section}/{section}/parity.json")
        outputs = record["checks"]["the float32 conversion"].values()
        return {"fp32_error": max(row["max_abs_diff"] / row["range"] for row in outputs)}


def _missed(section: str, name: str, ours: Row, peer: Row | None) -> str:
    slower = section == "openvino" and peer and ours["speed"] < SHARE_OF_NNCFS_SPEED * peer["speed"]
    not_doubled = section == "litert" and name in SHOULD_DOUBLE and ours["speed"] < SPEED_OVER_FLOAT
    goals = {
        "loss from float": ours["float"] and is_clear(ours["float"] - ours["score"], ours["float"], 0),
        "score": peer and round(peer["score"] - ours["score"], 2) > SCORE_UNDER_PEER,
        "speed": slower or (not_doubled and "VNNI" in machine()),
    }
    return ", ".join(goal for goal, is_missed in goals.items() if is_missed)


def _print(section: str, results: dict[str, dict[str, Row]]) -> None:
    rows = []
    for name, found in results.items():
        row = found[section]
        ours, peer = row["ours"], row.get("peer")
        cells = [f"{each['score']:.2f} / {each['speed']:.2f}" if each else "fails" for each in (ours, peer)]
        exact = f"{ours['float']:.2f}" if ours["float"] else ""
        facts = ours["metric"], row["samples"], f"{row['fp32_error']:.0e}", exact
        rows.append((name, *facts, *cells, _missed(section, name, ours, peer)))
    print(f"\n{section}: score / speed as a multiple of float in the same runtime\n")
    print_table(["Model", "Metric", "Samples", "fp32 error", "Float", "edgekiln", PEERS[section], "Missed"], rows)
    if section == "litert" and "VNNI" not in machine():
        print(f"Without VNNI, the goal of {SPEED_OVER_FLOAT} times the speed of float cannot be judged.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[name for name in MODELS if name != "resnet18"])
    parser.add_argument("--targets", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--samples", type=int, default=64, help="calibration images, for every contender")
    parser.add_argument("--holdout", type=int, default=1000, help="the most samples to score on")
    parser.add_argument("--work", type=Path, help="keep builds and figures here, and reuse the figures that it holds")
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        work = (arguments.work or Path(folder)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        python = _peers_python(work)
        for name in arguments.models:
            file = work / name / "results.json"
            if not (file.exists() and set(arguments.targets) <= set(read_json(file))):
                contest = Contest(work / name, name, arguments.targets, arguments.samples, arguments.holdout)
                with contextlib.chdir(work / name):
                    contest.build_peers(python)
                    write_json(file, contest.measure())
            results[name] = read_json(file)
    for section in arguments.targets:
        _print(section, results)


if __name__ == "__main__":
    main()
