import shutil

import pytest

from tests.export.building import exported
from tests.export.sshd import running_sshd
from tests.support.converted import tiny_project
from tests.support.project import Project


@pytest.fixture(scope="session")
def export_once(tmp_path_factory):
    """Of a small INT8 classifier with a cut."""
    root = tmp_path_factory.mktemp("export") / "project"
    target = {"method": "minmax", "cut": {"outputs": ["relu2"]}}
    project = tiny_project(Project(root), "quantize", {"t": target}, task={"type": "classification"})
    return exported(project, "t", with_float=True)


@pytest.fixture
def export(export_once, tmp_path):
    return shutil.copytree(export_once, tmp_path / "an export")


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server
