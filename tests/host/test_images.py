"""`edgekiln toolchain`, on a toolchain of the test's own, so that no image that others use is removed."""

import shutil
import subprocess
import uuid

import pytest

from edgekiln.errors import UserError
from edgekiln.toolchain import image
from edgekiln.toolchain.engine import Engine
from edgekiln.toolchain.spec import Toolchain
from tests.host import servers
from tests.host.standin import REPOSITORY
from tests.host.team import command
from tests.support.needs import need

DOCKER = Engine("docker")


@pytest.fixture
def small(project, monkeypatch):
    """A project whose onnx toolchain is an image of one file."""
    monkeypatch.setenv("EDGEKILN_RUNTIME", "docker")
    project.link("stages", REPOSITORY / "stages")
    project.link("dvc.yaml", REPOSITORY / "dvc.yaml")
    project.write_params({})
    folder = project.root / "docker/onnx"
    base = Toolchain.named(project.root, "onnx").base_image
    real = (project.root / "docker/hailo8/Dockerfile").read_text()
    marked = real.partition(" AS install\n")[2].partition("COPY")[0]
    stages = f"FROM scratch AS install\n{marked}COPY mark /\nFROM scratch\nCOPY --from=install /mark /kept\n"
    (folder / "Dockerfile").write_text(f"ARG BASE={base}\n{stages}")
    (folder / "requirements.txt").write_text("")
    (folder / "mark").write_text(str(uuid.uuid4()))
    yield project.root
    DOCKER.ask("rmi", Toolchain.named(project.root, "onnx").tag)


def remove_image(root):
    """Gives its id."""
    tag = Toolchain.named(root, "onnx").tag
    identity = DOCKER.ask("image", "inspect", "--format", "{{.Id}}", tag).stdout
    subprocess.run(["docker", "rmi", tag], check=True, capture_output=True)
    return identity


@pytest.mark.docker
def test_images_travel_through_a_registry_and_a_file(small, tmp_path, monkeypatch):
    def state():
        return command(small, "toolchain", "list").splitlines()[1].partition("yes")[2].strip()

    assert state() == "not built"
    with servers.registry(tmp_path / "registry") as address:
        monkeypatch.setenv("EDGEKILN_REGISTRY", f"{address}/team")
        assert "pulling" in command(small, "toolchain", "pull", status=1)
        assert "Building the onnx toolchain" in command(small, "toolchain", "push")
        assert state().startswith("built on ")
        first = remove_image(small)
        for action in ("pull", "build"):
            assert "Building" not in command(small, "toolchain", action)
            command(small, "toolchain", "save", tmp_path / "images.tar")
            assert remove_image(small) == first
    command(tmp_path, "toolchain", "load", "images.tar")
    assert remove_image(small) == first


@pytest.mark.docker
def test_a_build_leaves_no_layer_but_its_images_own(small, monkeypatch):
    def leftovers():
        label = f"label={image.INSTALL_LABEL}={Toolchain.named(small, 'onnx').tag}"
        return DOCKER.ask("images", "--all", "--quiet", "--filter", label).stdout.split()

    def after_looking(engine, *arguments):
        if arguments[:2] == ("image", "prune"):
            before.extend(leftovers())
        return ask(engine, *arguments)

    before, ask = [], Engine.ask
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    monkeypatch.setattr(Engine, "ask", after_looking)
    command(small, "toolchain", "build")
    assert before and not leftovers()


@pytest.mark.docker
@pytest.mark.parametrize(
    "arguments, message",
    [
        (["push"], "name a registry"),
        (["build", "onxx"], "Did you mean 'onnx'?"),
        (["save", "images.tar", "hailo8"], "licensed to one user"),
        (["save", "absent/images.tar"], "there is no folder"),
        (["load", "absent.tar"], "there is no file absent.tar"),
        (["load", "params.yaml"], "Was it written by"),
        (["pull", "--registry", "https://127.0.0.1:1"], "without https://"),
    ],
)
def test_a_mistake_is_named(small, arguments, message):
    assert message in command(small, "toolchain", *arguments, status=1)


@pytest.mark.docker
def test_a_base_that_cannot_be_pulled_is_made_from_debian_unless_that_is_forbidden(small, monkeypatch):
    need(shutil.which("mmdebstrap"), "mmdebstrap")
    [closed] = servers.free_ports(1)
    (small / "docker/onnx/Dockerfile").write_text(f"ARG BASE=127.0.0.1:{closed}/python:3.11\n")
    toolchain = Toolchain.named(small, "onnx")
    monkeypatch.setenv("EDGEKILN_BASE", "registry")
    with pytest.raises(UserError, match=r"pulling 127\.0\.0\.1.* failed"):
        image.ensure_base(DOCKER, toolchain)
    monkeypatch.setenv("EDGEKILN_BASE", "auto")
    assert image.ensure_base(DOCKER, toolchain).description == "Debian 12"
