import pytest

from tests.host.team import LOCAL, copy_of
from tests.review.labelled import new_project


@pytest.fixture(scope="session")
def labelled_once(tmp_path_factory):
    project = new_project(tmp_path_factory.mktemp("labelled") / "project")
    project.init_dvc()
    project.edgekiln("build", "-j", "1", env=LOCAL)
    project.commit()
    return project


@pytest.fixture
def labelled(labelled_once, tmp_path, monkeypatch):
    """A built and committed project of its own, under the local runtime."""
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")
    project = copy_of(labelled_once, tmp_path / "labelled")
    project.write_params(project.params)
    return project
