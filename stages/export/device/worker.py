"""The process in which an export's own functions run. It answers pickled calls on its standard input and output."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.functions import load_function


def serve() -> None:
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
