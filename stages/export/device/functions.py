"""The user's own functions, called in a process of their own.

They name their files from the project's root, and import their neighbours by plain names. So they need a working
directory and a `sys.path` that an application must not be given.
"""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError

WORKER = "stages.export.device.worker"
START = f"import sys; sys.path[:] = ['.', *sys.path, *sys.argv[1:]]; import {WORKER}; {WORKER}.serve()"
LIBRARIES = ("numpy", "cv2", "PIL")
STOP_SECONDS = 5


class Functions:
    """`planned` is the manifest's `functions`. With none, no process is started."""

    def __init__(self, folder: Path, planned: Mapping[str, Any]) -> None:
        self._folder, self._planned, self._lock = folder, planned, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._parent = 0
        self._stop: Callable[[], object] = lambda: None

    def load(self, spec: str) -> Callable[..., Any]:
        self._ask(spec, None)
        return lambda *arguments: self._ask(spec, arguments)

    def close(self) -> None:
        self._stop()
        self._process = None

    def _ask(self, spec: str, arguments: tuple[Any, ...] | None) -> Any:
        with self._lock:
            # After a fork, the pipes are still the parent's.
            process = self._process if self._process and self._parent == os.getpid() else self._start()
            assert process.stdin and process.stdout
            try:
                pickle.dump((spec, self._planned, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                error, result = pickle.load(process.stdout)
            except BaseException as cause:
                # An answer may still be on its way, and the next call would take it for its own.
                process.kill()
                self.close()
                if isinstance(cause, EOFError | BrokenPipeError | pickle.UnpicklingError):
                    raise UserError(f"the Python that runs {spec} ended before it answered.") from None
                raise
        if error:
            raise UserError(error)
        return result

    def _start(self) -> "subprocess.Popen[bytes]":
        if getattr(sys, "frozen", False) or not sys.executable:
            raise UserError("this model's own functions need a Python to run in, and `sys.executable` is none.")
        # The application may have put these on its path itself.
        homes = [str(Path(sys.modules[name].__path__[0]).parent) for name in LIBRARIES if name in sys.modules]
        self._parent = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-B", "-c", START, *homes],
            cwd=self._folder,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._stop = weakref.finalize(self, _end, self._process, self._parent)
        return self._process


def _end(process: "subprocess.Popen[bytes]", parent: int) -> None:
    assert process.stdin and process.stdout
    if parent != os.getpid():
        return
    # A child of the application may hold the pipe open too, so closing it is not enough.
    with suppress(OSError), process.stdin:
        pickle.dump(None, process.stdin)
    process.stdout.close()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
