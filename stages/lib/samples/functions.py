"""Loads a function of the user's, named as `FILE.py:NAME`."""

import sys
import threading
import traceback
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, suggest
from stages.lib.samples.read_guard import UntrackedRead, reading_only
from stages.lib.step.files import checked_bytes, checked_path


class RefusedRead(UserError):
    """A function read a file that it may not."""


def load_function(
    spec: str,
    planned: Mapping[str, Any],
    *,
    guard: Callable[[Collection[str]], AbstractContextManager[object]] = reading_only,
    refusals: Mapping[str, str] | None = None,
) -> Callable[..., Any]:
    """Whatever it raises becomes a message with the line of the user's file. Only one thread calls it at a time.

    `guard` keeps it to its planned files. `refusals` says, by path, why a file is not among those.
    """
    file, _, name = spec.rpartition(":")
    source = checked_bytes(planned[file])
    tracked = {
        file,
        planned[file]["path"],
        *(checked_path(each).as_posix() for each in planned[file].get("external", [])),
    }
    if (folder := str(Path(file).parent.absolute())) not in sys.path:
        sys.path.append(folder)
    module = sys.modules[f"user:{file}"] = types.ModuleType(f"user:{file}")
    module.__file__ = file
    with _as_users_code(file, refusals or {}), guard(tracked):
        exec(compile(source, file, "exec"), vars(module))
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{file} has no function {name!r}.{suggest(name, vars(module))}")
    lock = threading.Lock()

    def call(*arguments: Any, **keywords: Any) -> Any:
        with lock, _as_users_code(file, refusals or {}), guard(tracked):
            return function(*arguments, **keywords)

    return call


@contextmanager
def _as_users_code(file: str, refusals: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except UntrackedRead as read:
        if str(read) in refusals:
            raise RefusedRead(f"{_line_of(file, read)}: this reads {read}, {refusals[str(read)]}") from None
        remedy = "List" if str(read).startswith("data/") else "Move it under data/, and list"
        raise UserError(
            f"{_line_of(file, read)}: this reads {read}, and a change to that file would rerun nothing. "
            f"{remedy} it in the model's `function_files`."
        ) from None
    except Exception as error:
        hint = ""
        if isinstance(error, ImportError):
            hint = " It may import files under data/, and the packages of the toolchain in docker/onnx."
        raise UserError(f"{_line_of(file, error)}: {type(error).__name__}: {error}.{hint}") from None


def _line_of(file: str, error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{file}:{lines[-1]}" if lines else file
