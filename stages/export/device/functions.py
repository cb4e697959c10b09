"""The user's own functions, called in a process of their own.

They name their files from the project's root, and import their neighbours by plain names. So they need a working
directory and a `sys.path` that an application must not be given.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.functions import load_function

WORKER = "stages.export.device.functions"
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


def serve() -> None:
    """The other process. It answers pickled calls on its standard input and output."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    # What a function prints must not be taken for an answer.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    sys.path[:] = [entry for entry in sys.path if entry not in ("", ".")]
    loaded: dict[str, Callable[..., Any]] = {}
    with suppress(EOFError, BrokenPipeError):
        while request := pickle.load(sys.stdin.buffer):
            spec, planned, arguments = request
            try:
                if spec not in loaded:
                    # The export's folder comes last, since it may also hold the application's modules.
                    sys.path += [*(str(Path(file).parent.absolute()) for file in planned), str(Path.cwd())]
                    loaded[spec] = load_function(spec, planned, guard=nullcontext)
                answer = None, None if arguments is None else _plain(loaded[spec](*arguments))
            except UserError as error:
                answer = str(error), None  # type: ignore[assignment]
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()


def _plain(value: Any) -> Any:
    """Without the user's own classes, which the application cannot import."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, str):
        return "".join(value)
    if value is None or type(value) in (bool, int, float):
        return value
    array = np.asarray(value)
    return None if array.dtype.hasobject else array
