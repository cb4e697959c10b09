import subprocess
from subprocess import PIPE, STDOUT

import pytest
from ruamel.yaml import YAML

from edgekiln.project import start
from edgekiln.project.additions import JOURNAL, copy_place
from edgekiln.project.new_model import with_entry
from tests.host.standin import EDGEKILN, finish
from tests.host.team import command, hashes
from tests.support.models import classifier


@pytest.mark.parametrize(
    "before, after",
    [
        ("a: 1", "a: 1\n\n# About.\ns:\n  new:\n    k: 1\n"),
        ("s: {}  # Mine.\nz: 1\n", "s:  # Mine.\n  new:\n    k: 1\nz: 1\n"),
        ("s:\nz: 1\n", "s:\n  new:\n    k: 1\nz: 1\n"),
        ("s: {old: {k: 0}, b: x}\n", "s:\n  old: {k: 0}\n  b: x\n  new:\n    k: 1\n"),
        (
            "s:\n    old: 0  # Mine.\n\n# Next.\nz: 1\n",
            "s:\n    old: 0  # Mine.\n    new:\n      k: 1\n\n# Next.\nz: 1\n",
        ),
        ("s:\r\n  old: 0\r\n", "s:\r\n  old: 0\r\n  new:\r\n    k: 1\r\n"),
        ("---\ns:\n  old: &é [0]\n  b: *é\n", "---\ns:\n  old: &é [0]\n  b: *é\n  new:\n    k: 1\n"),
    ],
)
def test_an_entry_is_added_and_the_rest_of_the_text_stays(before, after):
    assert with_entry(before, "s", ["new:", "  k: 1"], "About.") == after


@pytest.mark.pipeline
@pytest.mark.usefixtures("in_process")
def test_a_second_model_is_added_beside_the_first(built, sources, monkeypatch):
    sources.add_model("net.onnx", classifier(seed=1))
    arguments = ("add", "--model", sources.root / "net.onnx", "--images", sources.root / "photos")
    text, data = (built.root / "params.yaml").read_text(), hashes(built.root, "data")
    assert "already has a model 'net'" in command(built.root, *arguments, status=1)
    assert (built.root / "params.yaml").read_text() == text

    # While it copies, the user saves params.yaml and starts another `add`.
    others = []

    def copy_while_the_user_works(*place):
        if not others:
            (built.root / "params.yaml").write_text(f"{text}# Saved meanwhile.\n")
            second = [*EDGEKILN, "add", "--model", arguments[2], "--name", "three"]
            others.append(subprocess.Popen(second, cwd=built.root, stdout=PIPE, stderr=STDOUT, text=True))
            assert "Waiting for another job" in others[0].stdout.readline()
        copy_place(*place)

    monkeypatch.setattr(start, "copy_place", copy_while_the_user_works)
    assert "to be built as two-int8" in command(built.root, *arguments, "--name", "two")
    finish(others[0])
    assert "# Saved meanwhile." in (built.root / "params.yaml").read_text()
    params = YAML(typ="safe").load(built.root / "params.yaml")
    assert list(params["models"]) == ["net", "two", "three"]
    assert params["models"]["two"]["images"] == "data/two/images"
    assert params["models"]["net"] == built.params["models"]["net"]
    assert list(params["gates"]) == ["int8"]
    assert hashes(built.root, "data").items() > data.items()
    assert not (built.root / JOURNAL).exists()
    said = command(built.root, "build", "plan@two")
    assert "plan@two built" in said and "data.dvc" not in said
