"""Keeps the host from outliving DVC."""

import os
import signal
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

WATCH_SECONDS = 0.5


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
