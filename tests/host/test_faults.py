"""Faults in the middle of the real pipeline, under real DVC. Each must end in the bytes of an undisturbed build."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.hailo import graphs
from tests.hailo.harness import locked_standin, set_up
from tests.host.standin import containers_of, finish, wait_for
from tests.host.team import assert_cache_intact, command, plant, promised, unbuilt_copy_of

pytestmark = pytest.mark.pipeline

REPRO, BUILD = ("dvc", "repro"), ("edgekiln", "build")
# With its outputs written and not yet moved into place, the stage that build/hold names waits for that file to go.
HOLD = """
    hold = Path("build/hold")
    while hold.exists() and hold.read_text() == job.stage:
        (job.work / "held").touch()
        __import__("time").sleep(0.05)
"""


@contextlib.contextmanager
def held_at(project, stage, *program):
    hold = project.root / "build/hold"
    hold.parent.mkdir(exist_ok=True)
    hold.write_text(stage)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    process = subprocess.Popen([sys.executable, "-m", *program], cwd=project.root, **options)

    def is_held():
        assert process.poll() is None, process.stdout.read()
        return any(project.root.glob(f"build/.scratch/{stage}*/*/work/held"))

    try:
        wait_for(is_held)
        yield process
    finally:
        hold.unlink()


def stop_midway(project, stage, output, program, send, number):
    with held_at(project, stage, *program, stage) as process:
        assert containers_of(project.root)
        send(process.pid, number)
        said, _ = process.communicate(timeout=120)
        wait_for(lambda: not containers_of(project.root), 30)
    assert process.returncode != 0
    assert "Traceback" not in said
    assert "Interrupted." in said or number == signal.SIGKILL
    assert not (project.root / output).exists()


@pytest.fixture
def unbuilt(example, tmp_path, local_runtime):
    project = unbuilt_copy_of(example, tmp_path / "my models, v2: é")
    plant(project, HOLD)
    return project


@pytest.mark.docker
def test_each_kind_of_stage_is_stopped_midway(example, unbuilt, tmp_path, monkeypatch):
    """In Docker, with a symlink cache outside the project."""
    monkeypatch.setenv("EDGEKILN_RUNTIME", "docker")
    cache = tmp_path / "shared cache"
    (unbuilt.root / ".dvc/config.local").write_text(f"[cache]\ndir = {cache}\ntype = symlink\n")
    # Ctrl-C reaches the whole process group. `kill` reaches only the process that was started.
    for stage, output, program, send, number in [
        ("plan", "build/models/net/plan", REPRO, os.killpg, signal.SIGINT),
        ("prepare", "build/models/net/graph", REPRO, os.killpg, signal.SIGKILL),
        ("calibrate", "build/models/net/statistics", BUILD, os.killpg, signal.SIGINT),
        ("cut", "artifacts/body", REPRO, os.kill, signal.SIGTERM),
        ("quantize", "artifacts/int8", REPRO, os.kill, signal.SIGKILL),
        ("evaluate", "metrics/int8.json", BUILD, os.kill, signal.SIGKILL),
        ("benchmark", "metrics/int8.speed.json", BUILD, os.kill, signal.SIGTERM),
        ("report", "report", REPRO, os.killpg, signal.SIGHUP),
    ]:
        stop_midway(unbuilt, stage, output, program, send, number)

    assert unbuilt.repro() == ["report"]
    assert (unbuilt.root / "artifacts/int8/model.onnx").is_symlink()
    assert promised(unbuilt.root) == promised(example.root)
    assert_cache_intact(cache)


@pytest.mark.slow
@pytest.mark.docker
def test_core_ml_and_hailo_stages_are_stopped_midway(project, monkeypatch):
    monkeypatch.setenv("EDGEKILN_RUNTIME", "docker")
    set_up(project, graphs.cubes(), sdk=locked_standin(project))
    project.write_params(project.params | {"coreml": {"ios": {"model": "m"}}})
    plant(project, HOLD)
    for stage, output, *how in [
        ("coreml", "artifacts/ios", REPRO, os.killpg, signal.SIGINT),
        ("evaluate-coreml", "metrics/ios.json", REPRO, os.kill, signal.SIGKILL),
        ("hailo-parse", "build/hailo/t/parse", REPRO, os.kill, signal.SIGTERM),
        ("hailo-optimize", "build/hailo/t/optimize", REPRO, os.killpg, signal.SIGKILL),
        ("hailo-compile", "artifacts/t", BUILD, os.killpg, signal.SIGINT),
        ("evaluate-hailo", "metrics/t.json", BUILD, os.kill, signal.SIGKILL),
    ]:
        stop_midway(project, stage, output, *how)
    project.repro()
    assert project.metrics("t")["sqnr_db"] > 30
    assert project.edgekiln("verify").stdout.endswith("ios: identical\n")
    assert_cache_intact(project.root / ".dvc/cache")


def test_a_second_build_and_then_a_changed_image(example, unbuilt):
    """With a hardlink cache."""
    (unbuilt.root / ".dvc/config.local").write_text("[cache]\ntype = hardlink\n")
    with held_at(unbuilt, "prepare", *REPRO) as first:
        assert "busy" in unbuilt.dvc("repro", check=False).stdout
        assert "Another build is running" in command(unbuilt.root, "build", status=1)
        path = unbuilt.read_json("build/models/net/plan/calibration.json")["samples"][0]["path"]
        original = (unbuilt.root / path).read_bytes()
        (unbuilt.root / path).unlink()
        (unbuilt.root / path).write_bytes(original + b"\0")
    assert f"{path} has changed since `plan` ran" in finish(first, 255)

    (unbuilt.root / path).write_bytes(original)
    with held_at(unbuilt, "quantize", *BUILD) as first:
        assert "Unable to acquire lock" in unbuilt.dvc("repro", check=False).stdout
    finish(first)
    assert (unbuilt.root / "artifacts/int8/model.onnx").stat().st_nlink > 1
    assert promised(unbuilt.root) == promised(example.root)
    assert_cache_intact(unbuilt.root / ".dvc/cache")


@pytest.mark.parametrize("program", [REPRO, pytest.param(BUILD, marks=pytest.mark.slow)], ids=" ".join)
def test_the_disk_fills_just_as_a_stage_ends(example, small_disk, local_runtime, program):
    project = unbuilt_copy_of(example, small_disk / "project")
    plant(project, HOLD)
    with held_at(project, "quantize", *program, "quantize") as process, contextlib.suppress(OSError):
        # Otherwise removing the scratch folder would make room again.
        shutil.copytree(project.root / "build/.scratch", small_disk / "kept", copy_function=os.link)
        (small_disk / "other").write_bytes(bytes(30_000_000))
    said, _ = process.communicate(timeout=120)
    assert process.returncode != 0
    assert "No space left" in said or "the disk is full" in said
    assert "Traceback" not in said

    (small_disk / "other").unlink()
    project.repro("cut", "evaluate")
    assert promised(project.root) == promised(example.root)
    assert_cache_intact(project.root / ".dvc/cache")
