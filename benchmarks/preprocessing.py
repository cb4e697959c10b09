"""How often `init` finds the pixel values that each model of the zoo was trained on, with no labels.

It sees the model under another name, with no metadata, and 24 photos. The rival always takes 0 to 1.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.common import print_table
from stages.lib.declare.preprocess import Preprocess
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.tools.inspect.__main__ import main as inspect
from tests.support.project import Project
from tests.support.zoo import MODELS, ZOO, model_path

PHOTOS = 24


def guessed(model: Path, photos: list[Path]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        project, anonymous = Project(Path(folder, "project")), onnx.load(model)
        anonymous.ClearField("metadata_props")
        settings = {"onnx": project.add_model("data/net.onnx", anonymous), "images": "data/photos"}
        for photo in photos:
            project.link(f"data/photos/{photo.name}", photo)
        with contextlib.chdir(project.root):
            inspect(Job("inspect", Path(folder), settings=settings))
        return read_json(Path(folder, "out/inspect.json"))["guess"]["preprocess"]


def pixel_range(keys: dict[str, Any]) -> np.ndarray:
    """What black and white become, whatever the order of the colours."""
    given = Preprocess(**keys)
    return (np.array([0, 255]) - np.mean(given.mean)) / np.mean(given.std)


def is_same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return np.allclose(pixel_range(first), pixel_range(second), atol=np.ptp(pixel_range(second)) / 50)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip", type=int, default=0, help="how many photos to pass over, to try others")
    start = parser.parse_args().skip
    photos = sorted((ZOO / "data/coco_train/images").iterdir())[start : start + PHOTOS]
    rows, right = [], []
    for name in (name for name in MODELS if (ZOO / "models" / f"{name}.onnx").exists()):
        truth, found = MODELS[name].get("preprocess", {}), guessed(model_path(name), photos)
        colours = (Preprocess(**each).color for each in (truth, found))
        right.append([is_same(found, truth), is_same({}, truth), len(set(colours)) == 1])
        shown = ("{:.3g} to {:.3g}".format(*pixel_range(each)) for each in (truth, found))
        rows.append([name, *shown, "right" if right[-1][0] else "wrong"])
    print_table(["Model", "Trained on", "Guessed", ""], rows)
    scalings, rivals, orders = np.sum(right, axis=0)
    print(f"\nOf {len(rows)}, the scaling is right for {scalings}, and the colours' order for {orders}.")
    print(f"Always 0 to 1 is right for {rivals}.")


if __name__ == "__main__":
    main()
