"""The README's commands, in a copy of the repository. It borrows this environment, so nothing is installed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import REPOSITORY, Project

DEMO, OWN_MODEL = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)


@pytest.fixture
def checkout(tmp_path):
    project = Project(tmp_path / "edgekiln")
    for name in subprocess.check_output(["git", "ls-files"], cwd=REPOSITORY, text=True).splitlines():
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, project.root / name, follow_symlinks=False)
    project.run("git", "init", "-q")
    project.commit()
    (project.root / ".venv").mkdir()
    (project.root / ".venv/bin").symlink_to(Path(sys.executable).parent)
    (project.root / ".venv/pyvenv.cfg").symlink_to(Path(sys.prefix, "pyvenv.cfg"))
    (project.root / ".venv/lib").symlink_to(Path(sys.prefix, "lib"))
    (project.root / ".venv/installed").touch()
    return project


def run_block(project, block, but):
    commands = [line for line in block.splitlines() if not line.startswith(but)]
    script = re.sub(r"# .*delete its line `unconfirmed`.*", "sed -i /unconfirmed:/d params.yaml", "\n".join(commands))
    return project.run("bash", "-ec", script).stdout


@pytest.mark.pipeline
@pytest.mark.docker
def test_the_demo_builds_once_and_its_model_starts_a_project(checkout):
    printed = run_block(checkout, DEMO, but="make test")
    assert "toolchain, in docker" in printed
    assert checkout.run("git", "status", "--porcelain", "data.dvc").stdout == ""
    for name in ("resnet18-int8", "resnet18-ios", "resnet18-android", "resnet18-features"):
        assert re.search(rf"^{name} .* pass$", printed, re.MULTILINE)
        assert checkout.metrics(name)["cosine"] > 0.95
    assert (checkout.root / "artifacts/resnet18-ios/model.mlpackage/Manifest.json").is_file()
    android = checkout.metrics("resnet18-android")
    assert android["samples"] >= 60 and "calibrated_on" not in android
    assert android["agreement"] > 90 and "too small to judge" not in printed
    assert not re.search(r"\] \S+ built", run_block(checkout, DEMO, but="make test"))

    printed = run_block(checkout, OWN_MODEL, but="pip install")
    assert "The choice is #2, mode=fp16" in printed and re.search(r"metrics/resnet18-int8.json +sqnr_db", printed)
    assert (checkout.root.parent / "my-project/report/index.html").is_file()
    assert (checkout.root.parent / "deploy/run.py").is_file()
