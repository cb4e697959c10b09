import pytest

from tests.host.in_process import run_in_process
from tests.host.team import built_once, command, copy_of
from tests.review.labelled import new_project


def build_labelled(root):
    project = new_project(root)
    project.init_dvc()
    command(root, "build")
    project.commit()
    return project


@pytest.fixture
def labelled(tmp_path_factory, tmp_path, monkeypatch):
    """A built and committed project of its own, whose stages run in this process."""
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")
    run_in_process(monkeypatch)
    project = copy_of(built_once(tmp_path_factory, build_labelled), tmp_path / "labelled")
    project.write_params(project.params)
    return project
