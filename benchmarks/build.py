"""`edgekiln build` beside `dvc repro`, on 6 models and 18 targets: from nothing, and with nothing to do."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import print_table
from edgekiln.files import sha256
from tests.support.models import classifier
from tests.support.project import Project
from tests.support.zoo import add_zoo_model

ZOO_MODELS = (
    *("efficientnet_lite0_224", "resnet18", "espcn_x3_224"),
    *("yolov5n_320", "yolov5n_raw_416", "deimv2_atto_opset18_raw"),
)
SAMPLES = 32
IDLE_RUNS = 3
PROGRAMS = {"dvc repro": ("dvc", "repro"), "edgekiln build": ("edgekiln", "build")}


def _models(project: Project, zoo: bool, count: int) -> dict[str, Any]:
    if zoo:
        names = ZOO_MODELS[:count]
        return {name: add_zoo_model(project, name, samples=SAMPLES, holdout_samples=SAMPLES) for name in names}
    images = project.add_images("data/images", 2 * SAMPLES, size=(96, 128))
    return {
        f"net{seed}": {
            "onnx": project.add_model(f"data/net{seed}.onnx", classifier(size=96, seed=seed)),
            "images": images,
            "task": {"type": "classification"},
        }
        for seed in range(count)
    }


def example_params(project: Project, zoo: bool, count: int = len(ZOO_MODELS)) -> dict[str, Any]:
    """Each model has a float target, the default INT8 recipe and a plain one."""
    models = _models(project, zoo, count)
    recipes = {"int8": {}, "minmax": {"method": "minmax", "keep_float": []}}
    cuts = {f"{name}-float": {"model": name} for name in models}
    quantize = {f"{name}-{kind}": {"model": name, **recipe} for name in models for kind, recipe in recipes.items()}
    return {"models": models, "cut": cuts, "quantize": quantize}


def example_project(root: Path, zoo: bool, count: int = len(ZOO_MODELS)) -> Project:
    project = Project(root)
    project.write_params(example_params(project, zoo, count))
    project.init_dvc()
    project.edgekiln("toolchain", "build")
    return project


def _seconds(project: Project, program: tuple[str, ...]) -> float:
    started = time.perf_counter()
    project.run(sys.executable, "-m", *program)
    return time.perf_counter() - started


def artifact_hashes(root: Path) -> dict[Path, str]:
    folder = root / "artifacts"
    return {path.relative_to(folder): sha256(path) for path in folder.rglob("*") if path.is_file()}


def _rows(zoo: bool) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        projects = {name: example_project(Path(folder, name), zoo) for name in PROGRAMS}
        full = [_seconds(projects[name], program) for name, program in PROGRAMS.items()]
        rounds = [[_seconds(projects[name], program) for name, program in PROGRAMS.items()] for _ in range(IDLE_RUNS)]
        serial, parallel = (artifact_hashes(project.root) for project in projects.values())
        if serial != parallel:
            sys.exit("the two builds' artifacts differ")
    idle = [statistics.median(times) for times in zip(*rounds, strict=True)]
    models = "real models" if zoo else "tiny models"
    return [
        [f"{models}, {case}", f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.2f}"]
        for case, (theirs, ours) in (("from nothing", full), ("nothing to do", idle))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tiny", "real"], help="tiny models need no zoo, and show the overheads")
    only = parser.parse_args().only
    rows = [row for kind in ([only] if only else ["real", "tiny"]) for row in _rows(zoo=kind == "real")]
    print_table(["6 models, 18 targets", *(f"`{name}`" for name in PROGRAMS), "Times faster"], rows)


if __name__ == "__main__":
    main()
