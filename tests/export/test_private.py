"""Samples and labels never leave in an export, whatever the user's functions name."""

import json
import shutil

import pytest

from stages.lib.declare.errors import UserError
from tests.export.building import exported, manifest, run_py
from tests.support.converted import tiny_project
from tests.support.scripted import write

DECODE = """
def decode(outputs):
    return outputs["logits"] * float(open("data/scale.txt").read())
"""


def with_functions(project, source, task=None, **settings):
    project.add_images("data/val", 6, seed=1)
    write(project, "data/scale.txt", "2")
    write(project, "data/labels.csv", "".join(f"{index:04}.png,{index}\n" for index in range(6)))
    write(project, "data/mine.py", source)
    task = {"type": "embedding", "function": "data/mine.py:decode"} | (task or {})
    return tiny_project(project, "cut", {"t": {}}, holdout="data/val", task=task, **settings)


def shipped(folder):
    return sorted(path.relative_to(folder).as_posix() for path in (folder / "data").rglob("*") if path.is_file())


def test_no_sample_and_no_label_goes_with_a_function_under_any_name(project):
    named = [
        *("data/val/0001.png", "val/0002.png", "data/images/0019.png", "data/labels.csv"),
        *("data/copy.bin", "data/link.txt", "data/other/list.txt", "data/other/a/0000.png", "data/yolo/extra.txt"),
        *("data/yolo/notes.json", "data/set/data.yaml", "data/set/train/labels/elsewhere.txt"),
    ]
    metric = "def metric(candidate, reference, sample):\n    return len(truth())\n"
    metric += 'def truth():\n    return open("data/own.json").read()\n'
    source = f"UNUSED = {named}\n{DECODE}{metric}"
    listed = ["data/masks", "data/tables"]
    with_functions(project, source, {"metric": "data/mine.py:metric"}, function_files=listed, samples=2)
    shutil.copy(project.root / "data/val/0003.png", project.root / "data/copy.bin")
    (project.root / "data/link.txt").symlink_to("labels.csv")
    project.add_images("data/other/a", 2, seed=2)
    write(project, "data/other/list.txt", "a/0000.png\na/0001.png\n")
    for name in ("own.json", "yolo/extra.txt", "masks/0001_mask.png", "masks/0002.npy", "tables/gamma.txt"):
        write(project, f"data/{name}", name)
    for name in named[-3:]:
        write(project, name, name)
    classifier = {"onnx": "data/m.onnx", "holdout": "data/val", "task": {"type": "classification"}}
    detector = classifier | {"holdout": "data/other/list.txt", "task": {"type": "detection", "format": "yolov5"}}
    others = {"n": classifier | {"labels": "data/labels.csv"}, "o": detector | {"labels": "data/yolo"}}
    others["p"] = detector | {"labels": "data/set/data.yaml"}
    project.write_params(project.params | {"models": project.params["models"] | others})

    folder = exported(project, "t")
    assert shipped(folder) == ["data/mine.py", "data/scale.txt", "data/tables/gamma.txt"]
    assert "0001" not in json.dumps(manifest(folder)["functions"])
    run_py(folder, "--check")


@pytest.mark.parametrize("key", ["task", "preprocess"])
def test_a_function_that_needs_a_sample_is_not_exported(project, key):
    reading = "    try:\n        open('data/val/0001.png').close()\n    except Exception:\n        pass\n"
    bodies = {"task": "", "preprocess": "", key: reading}
    source = f"def load(image):\n{bodies['preprocess']}    return image[:16, :16].transpose(2, 0, 1) / 255\n"
    source += f"def decode(outputs):\n{bodies['task']}    return outputs['logits']\n"
    with_functions(project, source, preprocess={"function": "data/mine.py:load"})
    with pytest.raises(
        UserError, match=r"mine.py:\d: this reads data/val/0001.png, which is a sample of `models.m.hol"
    ):
        exported(project, "t")
