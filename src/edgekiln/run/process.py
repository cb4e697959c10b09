"""Keeps a step from outliving the host, and the host from outliving the build or the DVC that started it."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from edgekiln.run.job import EARLY, IN_BUILD

STOP_SECONDS = 20

# Arguments for /bin/sh. The host holds the far end of standard input and writes nothing. However the host ends,
# `kill -9` included, the kernel closes that end, `read` returns, and the step's process group is killed.
# The step's own command line follows as "$@", so the shell never parses it.
TETHER = (
    "-c",
    'exec 3<&0; "$@" </dev/null 3<&- & step=$!; '
    "{ read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 & wait $step 2>/dev/null",
    "edgekiln",
)
if TYPE_CHECKING:
    import psutil

WATCH_SECONDS = 0.5


def start_stage(
    folder: Path, label: str, arguments: Sequence[str], variables: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Starts `edgekiln ARGUMENTS` as DVC would. It watches this process, and its output comes through a pipe."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "edgekiln", *arguments],
        cwd=folder,
        env={**os.environ, **(variables or {}), "DVC_STAGE": label, IN_BUILD: "1"},
        stdin=subprocess.PIPE if EARLY in (variables or {}) else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # Ctrl-C then reaches it once, from this process, and not a second time while it clears up.
        start_new_session=True,
    )


def give_turn(process: subprocess.Popen[bytes]) -> None:
    """To a stage that was started early. If it has failed meanwhile, its output says why."""
    assert process.stdin is not None
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(b"\n")


def wait_for_turn() -> None:
    """Raises KeyboardInterrupt if the build has ended instead."""
    if not os.read(0, 1):
        raise KeyboardInterrupt


def run_tethered(
    shell: Sequence[str],
    command: Sequence[str],
    cwd: Path,
    env: Mapping[str, str] | None = None,
    output: int | None = None,
    once_started: Callable[[], None] | None = None,
) -> int:
    """`shell` starts /bin/sh, here or in a container. Gives the command's exit status, 128 + N for signal N."""
    far_end, near_end = os.pipe()
    try:
        process = subprocess.Popen(
            [*shell, *TETHER, *command],
            cwd=cwd,
            env=env,
            stdin=far_end,
            stdout=2 if output is None else output,
            stderr=output,
            start_new_session=True,
        )
    except OSError:
        os.close(near_end)
        raise
    finally:
        os.close(far_end)
    try:
        if once_started:
            once_started()
        status = process.wait()
    finally:
        os.close(near_end)
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
    return 128 - status if status < 0 else status


def end_with_dvc() -> None:
    """Interrupts this process if the DVC that started it is killed, since nobody would record its outputs."""
    parent, main = os.getppid(), threading.get_ident()

    def watch() -> None:
        # Imported here, it loads while the main thread waits for the engine.
        import psutil

        shell = _waiting_shell(parent)
        with suppress(psutil.NoSuchProcess):
            shells_parent = shell and shell.ppid()
            while os.getppid() == parent and (shell is None or shell.ppid() == shells_parent):
                time.sleep(WATCH_SECONDS)
        signal.pthread_kill(main, signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _waiting_shell(parent: int) -> "psutil.Process | None":
    """DVC runs `$SHELL -c COMMAND`. bash becomes the command, but dash stays in between, and outlives a killed DVC."""
    import psutil

    with suppress(psutil.Error, ValueError):
        process = psutil.Process(parent)
        *_, option, command = process.cmdline()
        if option == "-c" and command.startswith("edgekiln run "):
            return process
    return None
