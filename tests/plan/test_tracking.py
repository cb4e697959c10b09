"""Whatever a stage reads is tracked, or the build refuses it."""

import sys

import pytest

from stages.lib.declare.errors import UserError
from tests.support.models import classifier
from tests.support.scripted import write


@pytest.fixture
def net(project, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(project.root)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield {
        "onnx": project.add_model("data/models/net.onnx", classifier()),
        "images": project.add_images("data/photos/day", 5).removesuffix("/day"),
    }
    for name in ("data", "data.helper", "helper", "deep"):
        sys.modules.pop(name, None)


def plan(project, net):
    project.write_params({"models": {"net": net}, "quantize": {"q": {"model": "net", "mode": "dynamic"}}})
    project.run_stages("plan@net")
    return [project.read_json(f"build/models/net/plan/{which}.json") for which in ("calibration", "holdout")]


@pytest.mark.parametrize("folder", ["data/models", "data/photos", "data/photos/day"])
def test_a_link_to_a_folder_is_refused(project, net, tmp_path, folder):
    (project.root / folder).symlink_to((project.root / folder).rename(tmp_path / "elsewhere"))
    with pytest.raises(UserError, match=f"^{folder} is a link to a folder. DVC does not look into it.*Copy the folder"):
        plan(project, net)


def test_a_listed_image_in_a_linked_folder_is_refused(project, net):
    (project.root / "data/night").symlink_to("photos/day")
    listed = write(project, "data/list.txt", "night/0000.png\nphotos/day/0001.png\n")
    with pytest.raises(UserError, match=r"^data/night is a link to a folder"):
        plan(project, net | {"images": listed})


@pytest.mark.parametrize("folder", ["data/models", "data/photos/day"])
def test_a_nested_dvc_repository_is_refused(project, net, folder):
    (project.root / folder / ".dvc").mkdir()
    with pytest.raises(UserError, match=f"^{folder} is a DVC repository of its own"):
        plan(project, net)


def test_a_file_inside_a_git_folder_is_refused(project, net):
    with pytest.raises(UserError, match=r"^data/\.git belongs to version control"):
        plan(project, net | {"onnx": project.add_model("data/.git/net.onnx", classifier())})


def test_links_that_dvc_follows_are_accepted(project, net, tmp_path):
    before = plan(project, net)
    for path in (project.root / net["onnx"], project.root / "data"):
        path.symlink_to(path.rename(tmp_path / path.name))
    assert plan(project, net) == before


def with_decoder(project, net, source, **more):
    write(project, "data/code/mine.py", f"{source}\ndef decode(outputs):\n    return outputs['logits']\n")
    return net | {"task": {"type": "classification", "function": "data/code/mine.py:decode"}} | more


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("from data import helper", "data/helper.py"),
        ("import data.helper", "data/helper.py"),
        ("import helper", "data/code/helper.py"),
        ("import helper", "data/code/deep/__init__.py"),
        ("open('data/table.txt').close()", "data/table.txt"),
        ("import pathlib\npathlib.Path(__file__).with_name('table.txt').read_text()", "data/code/table.txt"),
    ],
)
def test_an_edit_to_what_a_decoder_needs_changes_the_holdouts_plan_alone(project, net, source, file):
    for path in ("data/helper.py", "data/code/deep/__init__.py", "data/table.txt", "data/code/table.txt"):
        write(project, path, "")
    write(project, "data/code/helper.py", "import deep")
    model = with_decoder(project, net, source)
    before = plan(project, model)
    write(project, file, "# edited")
    after = plan(project, model)
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)
    project.build()
    assert project.metrics("q")["agreement"] == 100


@pytest.mark.parametrize(
    "source",
    [
        "import importlib\nimportlib.import_module('data.' + 'helper')",
        "try:\n    open('data/help' + 'er.py').close()\nexcept Exception:\n    pass",
        "import cv2\ncv2.imread('data/help' + 'er.py')",
    ],
)
def test_a_file_that_a_function_reads_by_a_computed_name_must_be_listed(project, net, source):
    write(project, "data/helper.py", "")
    plan(project, with_decoder(project, net, source))
    with pytest.raises(UserError, match=r"mine.py:2: this reads data/helper.py, .* List it in the model's `function_f"):
        project.build()
    plan(project, with_decoder(project, net, source, function_files=["data/helper.py"]))
    project.build()
    assert project.metrics("q")["agreement"] == 100


def test_a_function_may_not_read_outside_data(project, net):
    write(project, "notes.txt", "")
    plan(project, with_decoder(project, net, "open('notes.txt').close()"))
    with pytest.raises(UserError, match=r"reads notes.txt, .* Move it under data/"):
        project.build()
