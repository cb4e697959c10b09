"""A tiny labelled project: the class of an image is its brightest channel."""

import io
import json
from contextlib import chdir, redirect_stdout

import numpy as np
from PIL import Image

from edgekiln.cli import main
from tests.support.models import parse
from tests.support.project import Project

IMAGES = 30


def channel_picker(order=(0, 1, 2)):
    text = """g (float[1, 3, 8, 8] x) => (float[1, 3] y) {
        a = GlobalAveragePool(x)  b = Flatten(a)  y = MatMul(b, w) }"""
    return parse(text, w=np.eye(3, dtype="f4")[list(order)])


def add_image(project, index):
    colour = [20 + index] * 3
    colour[index % 3] += 100
    (project.root / "data/val").mkdir(exist_ok=True)
    Image.new("RGB", (8, 8), tuple(colour)).save(project.root / f"data/val/p{index}.png")


def write_labels(project, wrong=0, name="labels.csv"):
    rows = (f"p{index}.png,{(index + (index < wrong)) % 3}\n" for index in range(2 * IMAGES))
    (project.root / "data" / name).write_text("".join(rows))
    return f"data/{name}"


def new_project(root):
    project = Project(root)
    for index in range(IMAGES):
        add_image(project, index)
    model = {
        "onnx": project.add_model("data/net.onnx", channel_picker()),
        "holdout": "data/val",
        "labels": write_labels(project),
        "task": {"type": "classification"},
    }
    project.add_model("data/other.onnx", channel_picker((0, 2, 1)))
    project.write_params(
        {
            "models": {"net": model},
            "quantize": {"a": {"model": "net", "mode": "dynamic"}, "b": {"model": "net", "mode": "fp16"}},
            "gates": {"a": {"top1": {"max_drop": 5, "max_regression": 5}}},
        }
    )
    return project


def edgekiln(project, *arguments):
    """The exit status, and what was printed as the result."""
    with chdir(project.root), redirect_stdout(io.StringIO()) as printed:
        return main(list(arguments)), printed.getvalue()


def stale(project):
    """Why each target is called stale. It also checks that `check` fails then."""
    status, printed = edgekiln(project, "check", "--json")
    found = {each["target"]: each["message"] for each in json.loads(printed)["notices"] if each["kind"] == "stale"}
    assert status == bool(found), printed
    return found
