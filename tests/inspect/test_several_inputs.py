"""What `init` writes for a model with several image inputs or a fourth channel must build as it is."""

import contextlib

import pytest

from edgekiln.project.new_model import model_lines
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.tools.inspect.__main__ import main
from tests.support.inputs import four_channels, stereo


def write_first_params(project, tmp_path, model):
    settings = {"onnx": project.add_model("data/m.onnx", model), "images": "data/images"}
    with contextlib.chdir(project.root):
        main(Job("inspect", tmp_path, settings=settings))
    facts = read_json(tmp_path / "out/inspect.json")
    entry = "".join(f"  {line}\n" for line in model_lines("m", settings, facts))
    project.write_params(f"models:\n{entry}quantize: {{q: {{model: m}}}}\n")
    return entry, facts["guess"]


@pytest.mark.parametrize(
    ("left", "right", "is_guess"), [("left", "right", False), ("z_Left", "a_Right", False), ("cam0", "cam1", True)]
)
def test_each_input_gets_its_subfolder(project, tmp_path, left, right, is_guess):
    for name in (left, right):
        project.add_images(f"data/images/{name}", 5)
    entry, _ = write_first_params(project, tmp_path, stereo())
    assert f"images: {{left: data/images/{left}, right: data/images/{right}}}{'  # GUESS' * is_guess}" in entry
    assert ("alphabetical" in entry) == is_guess
    project.build()


def test_without_subfolders_the_warning_names_the_setting(project, tmp_path):
    project.add_images("data/images", 5)
    _, guess = write_first_params(project, tmp_path, stereo())
    assert "`{left: FOLDER, right: FOLDER}`" in guess["warnings"][0]


def test_four_channels_are_read_as_rgba(project, tmp_path):
    project.add_images("data/images", 5)
    entry, _ = write_first_params(project, tmp_path, four_channels())
    assert "color: rgba  # GUESS" in entry
    project.build()
