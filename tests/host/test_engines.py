"""Engines and machines other than the test machine's, played by scripts and dry runs."""

import json
import os
import subprocess
import sys

import pytest

from edgekiln.errors import UserError
from edgekiln.toolchain.engine import Engine, content_pin, find_sdk_image
from edgekiln.toolchain.local import install_locked
from edgekiln.toolchain.sandbox import container_command
from edgekiln.toolchain.spec import Toolchain
from tests.host.standin import REPOSITORY


def scripted_engine(folder, cases):
    """A `docker` whose answers are the branches of a shell `case` on its arguments."""
    folder.mkdir()
    (folder / "docker").write_text(
        f'#!/bin/sh\necho "$1" >> "{folder}/calls"\ncase "$*" in\n{cases}\n*) exit 1;;\nesac\n'
    )
    (folder / "docker").chmod(0o755)
    return Engine(str(folder / "docker"))


@pytest.mark.parametrize(
    "version, owner, gpu",
    [
        ("Client: Docker Engine", "1000:1000", "--gpus=all"),
        ("Server: Docker Desktop", "0:0", "--gpus=all"),
        ("Client: Podman Engine", "0:0", "--device=nvidia.com/gpu=all"),
    ],
)
def test_a_step_runs_as_whoever_owns_the_mounted_folders(local, tmp_path, monkeypatch, version, owner, gpu):
    monkeypatch.setenv("EDGEKILN_CACHE", str(tmp_path / "cache"))
    for name in ("getuid", "getgid"):
        monkeypatch.setattr(os, name, lambda: 1000)
    engine = scripted_engine(tmp_path / "bin", f'version) echo "{version}";;\nrun*stat*) echo {owner};;')
    plain, with_gpu = (
        container_command(engine, Toolchain(local.root, "bare", "0" * 64, gpu=wanted), "image", local.root, {})
        for wanted in (False, True)
    )
    assert set(with_gpu) - set(plain) == {gpu}
    assert [option for option in plain if option.startswith("--user")] == [f"--user={owner}"]
    assert (tmp_path / "bin/calls").read_text().split().count("run") == 1


def test_a_pinned_sdk_image_is_found_under_either_stores_id(tmp_path):
    def engine_with(name, layers):
        record = json.dumps([{"Id": f"sha256:{name}", "RootFS": {"Layers": layers}, "Config": {"Env": ["A=1"]}}])
        cases = f"images*) echo sha256:{name};;\n\"image inspect -- \"*) echo '{record}';;"
        return scripted_engine(tmp_path / name, cases)

    pin = content_pin(engine_with("classic", ["a", "b"]), "suite:latest")
    toolchain = Toolchain(REPOSITORY, "hailo8", "0" * 64, {"image": pin})
    assert find_sdk_image(engine_with("containerd", ["a", "b"]), toolchain) == "sha256:containerd"
    with pytest.raises(UserError, match=r"AI Software Suite.*toolchain pin"):
        find_sdk_image(engine_with("another", ["a", "c"]), toolchain)


def test_the_local_runtime_never_compiles_a_package(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path))
    (tmp_path / "native-1.0.tar.gz").touch()
    (tmp_path / "requirements.txt").write_text(f"native==1.0 --hash=sha256:{'0' * 64}\n")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    with pytest.raises(UserError, match=r"(?s)no usable wheels.*macOS 14"):
        install_locked(tmp_path / "requirements.txt", tmp_path / "env")


@pytest.mark.pipeline
@pytest.mark.parametrize(
    "name, platform",
    [("onnx", "aarch64-apple-darwin"), ("onnx", "aarch64-manylinux_2_28"), ("coreml", "aarch64-apple-darwin")],
)
def test_a_lock_has_wheels_for_macos_14_and_for_linux_on_arm(tmp_path, name, platform):
    options = ["--dry-run", "--target", tmp_path, "--python-version", "3.11", "--python-platform", platform]
    lock = ["--only-binary=:all:", "--no-deps", "--require-hashes", "--requirement", "requirements.txt"]
    done = subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", *options, *lock],
        cwd=REPOSITORY / "docker" / name,
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
