"""What goes wrong with the machine, seen through a stand-in stage."""

import contextlib
import fcntl
import os
import shutil
import signal
import time

import pytest

from edgekiln.run.process import WATCH_SECONDS
from tests.host.standin import StandIn, containers_of, finish, wait_for

pytestmark = pytest.mark.pipeline

# A child of the step holds a lock for as long as it lives, which shows from outside whether anything is left.
HANG = """
    import fcntl
    (out / "result").write_text("half")
    if not Path("data/go").exists():
        held = open(scratch / "work/opening", "w")
        fcntl.flock(held, fcntl.LOCK_EX)
        os.rename(scratch / "work/opening", scratch / "work/held")
        os.fork()
        time.sleep(120)
    (out / "result").write_text("whole")
"""


def is_free(file):
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_nothing_outlives_the_host(standin, number):
    standin.stage(HANG)
    host = standin.start()
    with standin.wait_for_scratch_file("held").open() as held:
        assert not is_free(held)
        os.killpg(host.pid, number)
        said = finish(host, -9 if number == signal.SIGKILL else 130)
        wait_for(lambda: is_free(held), 30)
    assert number == signal.SIGKILL or said.splitlines()[-1].startswith("Interrupted.")
    if standin.env["EDGEKILN_RUNTIME"] == "docker":
        wait_for(lambda: not containers_of(standin.root), 30)
    assert not (standin.root / "artifacts/a").exists()

    standin.write("data/go", "")
    standin.run()
    assert standin.output() == "whole"
    assert list(standin.root.glob("build/.scratch/*/")) == []


# With a command after it, any shell waits for edgekiln, as dash always does.
@pytest.mark.parametrize("child", ['"$@"', "sh -c 'edgekiln run make; true'"], ids=["directly", "through a shell"])
def test_a_stage_ends_when_dvc_is_killed(local, child):
    local.stage(HANG)
    parent = local.start(prefix=["sh", "-c", f"{child}; true", "dvc"], DVC_STAGE="make@a")
    local.wait_for_scratch_file("held")
    parent.kill()
    assert "Interrupted." in finish(parent, -9)


def test_a_stage_goes_on_when_the_shell_that_started_dvc_ends(local):
    local.stage(HANG)
    terminal = local.start(prefix=["sh", "-c", """sh -c '"$@"; true' dvc "$@"; true""", "terminal"], DVC_STAGE="make@a")
    with local.wait_for_scratch_file("held").open() as held:
        terminal.kill()
        time.sleep(3 * WATCH_SECONDS)
        assert not is_free(held)
        os.killpg(terminal.pid, signal.SIGKILL)
    finish(terminal, -9)


def test_the_same_stage_twice_at_once_takes_turns(local):
    local.stage(HANG)
    first = local.start()
    local.wait_for_scratch_file("held")
    local.write("data/go", "")
    second = local.start()
    assert second.stdout.readline() == "Waiting for another job that is running make@a.\n"
    first.kill()
    finish(first, -9)
    finish(second)
    assert local.output() == "whole"


@pytest.mark.docker
def test_running_out_of_memory_is_explained(contained):
    contained.stage("(out / 'result').write_bytes(b'x' * 400_000_000)")
    said = contained.run(status=1, EDGEKILN_MEMORY="64m")
    assert "ran out of memory. Raise EDGEKILN_MEMORY, which is 64m" in said
    assert not (contained.root / "artifacts").exists()
    assert containers_of(contained.root) == []


@pytest.mark.parametrize("runtime", ["local", pytest.param("docker", marks=pytest.mark.docker)])
def test_a_full_disk_is_named_and_the_space_given_back(small_disk, runtime):
    project = StandIn(small_disk / "project", runtime)
    project.write("artifacts/a/result", "old")
    project.stage("(out / 'result').write_text('new' * 4_000_000)")
    (small_disk / "other").write_bytes(bytes(20_000_000))
    assert "the disk is full" in project.run(status=1)
    assert project.output() == "old"
    assert shutil.disk_usage(small_disk).free > 4_000_000

    with contextlib.suppress(OSError):
        (small_disk / "other").write_bytes(bytes(30_000_000))
    said = project.run(status=1)
    assert said.startswith("error: the disk is full")

    (small_disk / "other").unlink()
    project.run()
    assert project.output().startswith("new")


@pytest.fixture
def dead_engine(tmp_path):
    """A stand-in for the client, whose daemon answers until the file `down` exists, and stops during a run."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/docker").write_text(
        f'#!/bin/sh\n[ "$1" = run ] && : > "{tmp_path}/down"\n'
        f'[ -e "{tmp_path}/down" ] || exit 0\n'
        "echo 'Cannot connect to the Docker daemon. Is the docker daemon running?' >&2\nexit 125\n"
    )
    (tmp_path / "bin/docker").chmod(0o755)
    return str(tmp_path / "bin")


def test_an_engine_that_stops_is_named(local, dead_engine):
    local.stage("(out / 'result').write_text('new')")
    local.run()
    said = local.run(status=1, PATH=dead_engine, EDGEKILN_RUNTIME="auto")
    assert "was cut off, because docker stopped answering: Cannot connect" in said

    said = local.run(status=1, PATH=dead_engine, EDGEKILN_RUNTIME="docker")
    assert "docker, which cannot be reached: Cannot connect" in said
    assert "EDGEKILN_RUNTIME=local" in said

    said = local.run(PATH=dead_engine, EDGEKILN_RUNTIME="auto")
    assert "warning: docker cannot be reached" in said
    assert "local runtime" in said


@pytest.mark.docker
def test_the_real_client_with_no_daemon_is_explained(contained, tmp_path):
    contained.stage("")
    said = contained.run(status=1, DOCKER_HOST=f"unix://{tmp_path}/absent")
    assert said.startswith("error: EDGEKILN_RUNTIME is docker, which cannot be reached:")
