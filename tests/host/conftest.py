import os
import shutil
import signal
import subprocess

import pytest

from tests.host.in_process import run_in_process
from tests.host.standin import StandIn
from tests.host.team import at, build_example, built_once, copy_of
from tests.support.models import classifier
from tests.support.needs import need

# Tests reach no server but their own: not DVC's update check, a cloud's metadata service, or a public registry.
os.environ["DVC_TEST"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if shutil.which("mmdebstrap"):
    os.environ.setdefault("EDGEKILN_BASE", "debian")
# A run in the background, or under nohup, would hand its deafness down to the commands that tests interrupt.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(params=["local", pytest.param("docker", marks=pytest.mark.docker)])
def standin(request, tmp_path):
    """Under each runtime, in a folder whose name is hard to pass to an engine."""
    return StandIn(tmp_path / 'a b,c:d"é', request.param)


@pytest.fixture
def local(tmp_path):
    return StandIn(tmp_path / "project", "local")


@pytest.fixture
def contained(tmp_path):
    return StandIn(tmp_path / "project", "docker")


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", tmp_path / "disk"], capture_output=True
    )
    need(mounted.returncode == 0, "the right to mount a small tmpfs")
    yield tmp_path / "disk"
    subprocess.run(["umount", "--lazy", tmp_path / "disk"], check=True)


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """The real pipeline, built once by `dvc repro` under the local runtime, and committed. Read only."""
    return built_once(tmp_path_factory, build_example)


@pytest.fixture
def local_runtime(monkeypatch):
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")


@pytest.fixture
def in_process(monkeypatch):
    run_in_process(monkeypatch)


@pytest.fixture
def built(example, tmp_path, local_runtime):
    """A copy of `example` to change, under the local runtime."""
    return copy_of(example, tmp_path / "built")


@pytest.fixture
def sources(tmp_path, local_runtime):
    """A folder with what a newcomer has: model.onnx, photos/ and labels.csv."""
    folder = at(tmp_path / "home")
    folder.add_model("model.onnx", classifier())
    folder.add_images("photos", 20)
    (folder.root / "labels.csv").write_text("".join(f"{index:04}.png,{index % 5}\n" for index in range(20)))
    return folder
