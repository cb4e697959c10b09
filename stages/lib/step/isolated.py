"""Calls a function in a process of its own, for a runtime that may crash or that reports only in its log."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from stages.lib.declare.plugins import ROOT

T = TypeVar("T")

_CHILD = """
import pickle, sys
function, arguments = pickle.load(sys.stdin.buffer)
result = function(*arguments)
with open(sys.argv[1], "wb") as file:
    pickle.dump(result, file)
"""


@dataclass(frozen=True)
class Outcome(Generic[T]):
    result: T | None
    """None if the function did not return."""
    crashed: bool
    log: str
    """All that the process printed."""


def isolated(function: Callable[..., T], *arguments: Any, **variables: str) -> Outcome[T]:
    """`variables` are added to its environment."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result")
        done = subprocess.run(
            [sys.executable, "-c", _CHILD, file],
            input=pickle.dumps((function, arguments)),
            env=os.environ | {"PYTHONPATH": str(ROOT.parent)} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if done.returncode == -signal.SIGKILL:
            raise MemoryError
        result = pickle.loads(file.read_bytes()) if file.exists() else None
    return Outcome(result, done.returncode < 0, done.stdout.decode(errors="replace"))
