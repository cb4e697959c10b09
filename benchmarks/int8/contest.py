"""One model in all three runtimes: built by the real stages and by the peers, then scored and timed."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import measure
from benchmarks.int8.peers import TITLES, build_peer
from benchmarks.int8.runtimes import BACKENDS, load, peers_python, speeds
from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.lib.graph.boundary import network_nodes
from stages.lib.graph.nodes import name_of
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import Comparison
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.targets.quantize.optimizer_check import exact_session
from tests.support.project import Project
from tests.support.zoo import add_zoo_model

SCORED = {
    "efficientnet_lite0_224": "top1",
    "efficientnet_b0": "top1",
    "mobilenetv3_small_224": "top1",
    "mobilenetv1_025_128": "top1",
    "yolov5n_320": "map",
    "yolov5n_raw_416": "map",
    "yolox_nano": "map",
    "nanodet_m_320": "map",
    "picodet_s_320": "map",
    "deimv2_atto_opset18_raw": "map",
    "yolov5n_seg_640": "mask_map",
    "yolo11n_pose_640": "keypoint_map",
    "simplepose_nano_256x192": "keypoint_map",
    "deeplab_v3_257": "miou",
    "selfie_seg_144x256": "miou",
}
UNLABELLED = {
    "reid_retail_0288": "cosine",
    "ultraface_rfb320": "sqnr_db",
    "espcn_x3_224": "psnr_db",
    "realesr_animevideov3_x4_128": "psnr_db",
    "lytnet_320x240": "psnr_db",
}
METRICS = SCORED | UNLABELLED
# Every other model is a file NAME.onnx in a folder of the user's, and takes pictures as this one does.
LIKE = "mobilenetv3_small_224"
FEW_SAMPLES = 16

Row = dict[str, Any]


def model_entry(project: Project, name: str, folder: Path | None, samples: int) -> dict[str, Any]:
    """A model with no score takes few samples. One that is not in `METRICS` has no task either."""
    few = {} if name in SCORED else {"samples": FEW_SAMPLES, "holdout_samples": 2 * FEW_SAMPLES}
    if name in METRICS and not (folder and (folder / f"{name}.onnx").exists()):
        return add_zoo_model(project, name, **{"samples": samples} | few)
    assert folder is not None
    bare = {} if name in METRICS else {"task": None, "labels": None, "preprocess": None, "holdout_samples": 1}
    entry = add_zoo_model(project, LIKE) | {"samples": samples} | few
    scaling = {key: entry["preprocess"][key] for key in ("mean", "std")}
    entry |= bare | ({"preprocess": scaling} if bare else {})
    entry["onnx"] = project.link("data/model.onnx", folder / f"{name}.onnx")
    return {key: value for key, value in entry.items() if value is not None}


def scores(job: Job, runs: Mapping[str, Callable[[Arrays], Arrays]], metric: str) -> dict[str, float]:
    """On the holdout: against its labels, or else against the float model. A cosine is given times 100."""
    samples = Samples.of(job, "holdout")
    comparisons = {key: Comparison(job.task, samples, labelled=True) for key in runs}
    exact = None if metric in SCORED.values() else Session(job.graph_folder / "model.onnx")
    for sample in samples:
        reference = exact.run(sample.feeds) if exact else {}
        for key, run in runs.items():
            outputs, scorer = run(sample.feeds), comparisons[key].scorer
            if reference:
                comparisons[key].add(sample, reference, outputs)
            else:
                scorer.record(scorer.measure(sample, outputs, outputs))
    return {key: each.metrics()[metric] * (100 if metric == "cosine" else 1) for key, each in comparisons.items()}


@dataclass(frozen=True)
class Contest:
    """What it has measured stays in `results.json`, by contender, so that a stopped run can go on."""

    work: Path
    name: str
    folder: Path | None
    samples: int
    seeds: int

    @property
    def root(self) -> Path:
        return self.work / self.name

    @property
    def results(self) -> dict[str, Row]:
        return read_json(self.root / "results.json")

    def _job(self) -> Job:
        return Job.load(self.root / "build/config/evaluate/quantize.json", self.work)

    def _float(self, section: str) -> Path:
        return self.root / ("float" if section == "quantize" else f"build/{section}/{section}/float")

    def build(self) -> None:
        if (self.root / "results.json").exists():
            return
        peers_python()
        project, found = Project(self.root), dict[str, Row]()
        model = model_entry(project, self.name, self.folder, self.samples)
        others = [f"seed{seed}" for seed in range(1, self.seeds if self.name in SCORED else 1)]
        models = {name: model | {"seed": seed} for seed, name in enumerate(["seed0", *others])}
        targets: dict[str, Row] = {section: {section: {"model": "seed0"}} for section in BACKENDS}
        targets["quantize"] |= {name: {"model": name} for name in others}
        project.write_params({"models": models, **targets})
        project.run_stages(*(f"{stage}@{name}" for name in models for stage in ("plan", "prepare", "calibrate")))
        for section, name in [(each, name) for each in targets for name in targets[each]]:
            try:
                project.run_stage(f"{section}@{name}")
            except UserError as error:
                print(f"{self.name} has no {section} artifact: {error}", file=sys.stderr)
            else:
                found[name] = {"section": section, "folder": f"artifacts/{name}"}
        with contextlib.chdir(self.root):
            source = io.load(self._job().graph_folder / "model.onnx")
            self._float("quantize").mkdir(exist_ok=True)
            io.save(source, self._float("quantize") / "model.onnx")
            write_json(self._float("quantize") / "provenance.json", {})
            if self.name in METRICS:
                decoder = {*map(name_of, source.graph)} - {*map(name_of, network_nodes(source.graph))}
                found |= self._peers(sorted(decoder))
                found["float"] = {"section": "quantize", "folder": "float"}
                self._score(found)
        write_json(self.root / "results.json", found)

    def _peers(self, decoder: list[str]) -> dict[str, Row]:
        """A peer that fails, or whose file does not run, has no figures."""
        feeds, found = [sample.feeds for sample in Samples.of(self._job(), "calibration")], {}
        for section, title in TITLES.items():
            folder = f"peers/{section}"
            try:
                build_peer(section, self._float(section), feeds, decoder, Path(folder))
                load(section, Path(folder)).predict(feeds[0])
            except Exception as error:
                print(f"{title} failed on {self.name}: {error!r}"[:400], file=sys.stderr)
            else:
                found[title] = {"section": section, "folder": folder}
        return found

    def _score(self, found: dict[str, Row]) -> None:
        """The advice gets exact sums, as a CPU with VNNI gives them."""
        runs = {name: load(row["section"], Path(row["folder"])).predict for name, row in found.items()}
        if advice := found.get(TITLES["quantize"]):
            runs[TITLES["quantize"]] = exact_session(io.load(Path(advice["folder"], "model.onnx"))).run  # type: ignore[assignment]
        for name, score in scores(self._job(), runs, METRICS[self.name]).items():
            found[name]["score"] = score

    def time(self) -> None:
        """Nothing else should run meanwhile."""
        found = self.results
        with contextlib.chdir(self.root):
            feeds = Samples.of(self._job(), "holdout").load(0).feeds
            for section in (each for each in BACKENDS if each in found and "speed" not in found[each]):
                rows = [found[name] for name in (section, TITLES[section]) if name in found]
                loaded = [load(section, Path(row["folder"])) for row in rows]
                for row, speed in zip(rows, speeds(load(section, self._float(section)), loaded, feeds), strict=True):
                    row["speed"] = speed
        write_json(self.root / "results.json", found)

    def peak_mb(self) -> float:
        """Of the `quantize` stage."""
        project = Project(self.root)
        model = model_entry(project, self.name, self.folder, self.samples) | {"samples": self.samples}
        project.write_params({"models": {"m": model}, "quantize": {"q": {"model": "m"}}})
        project.run_stages("plan@m", "prepare@m", "calibrate@m")
        step = "stages.step", "stages.targets.quantize.build", "build/config/quantize/q.json", "built"
        return measure("-m", *step, cwd=self.root).peak_mb
