import contextlib

import onnx
import pytest
from PIL import Image

from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.tools.inspect.__main__ import main
from tests.support.scripted import HEIGHT, WIDTH, scripted_model
from tests.tasks.outputs import COUNT


@pytest.fixture
def inspect(project, tmp_path):
    def run(model, **settings):
        path = model if isinstance(model, str) else project.add_model("data/net.onnx", model)
        with contextlib.chdir(project.root):
            main(Job("inspect", tmp_path, settings={"onnx": path} | settings))
        return read_json(tmp_path / "out/inspect.json")

    return run


@pytest.fixture
def guess(project, inspect):
    def run(outputs, labels=None, **metadata):
        (project.root / "data/val").mkdir(exist_ok=True)
        for index in range(COUNT):
            Image.new("RGB", (WIDTH, HEIGHT), (index,) * 3).save(project.root / f"data/val/{index}.png")
        onnx.helper.set_model_props(model := scripted_model(outputs), metadata)
        return inspect(model, images="data/val", labels=labels)

    return run
