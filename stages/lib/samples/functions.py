"""Loads a function of the user's, `FILE.py:NAME`, and keeps it from reading a file that its stage does not track."""

import functools
import importlib.util
import os
import sys
import tempfile
import threading
import traceback
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, suggest
from stages.lib.declare.plugins import ROOT
from stages.lib.step.files import checked_bytes, checked_path

SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/sys", "/usr", "/System")
# Libraries that open files in C, out of Python's sight: the module, and the function that takes the path.
NATIVE_READERS = (("cv2", "imread"), ("onnxruntime", "InferenceSession"))

_running = threading.local()


class RefusedRead(UserError):
    """A function read a file that it may not."""


class UntrackedRead(BaseException):
    """Not an Exception, so that a `try` in the user's code cannot swallow it and go on without the file."""


@contextmanager
def reading_only(files: Collection[str]) -> Iterator[None]:
    """Within this, in this thread, only these files and the toolchain's own may be read."""
    _install()
    _running.allowed = files
    try:
        yield
    finally:
        _running.allowed = None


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


@functools.cache
def _install() -> None:
    sys.addaudithook(_on_event)
    for name, attribute in NATIVE_READERS:
        if module := sys.modules.get(name):
            reader = getattr(module, attribute)
            if isinstance(reader, type):
                reader.__init__ = _checking(reader.__init__, 1)  # type: ignore[misc]
            else:
                setattr(module, attribute, _checking(reader, 0))


def _checking(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    def checked(*arguments: Any, **keywords: Any) -> Any:
        _on_event("open", arguments[position : position + 1] or (None,))
        return function(*arguments, **keywords)

    return checked


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (allowed := getattr(_running, "allowed", None)) is None:
        return
    if not isinstance(arguments[0], str | os.PathLike):
        return
    name = os.fsdecode(arguments[0])
    with suppress(ValueError):
        name = importlib.util.source_from_cache(name)
    path, project = Path(os.path.normpath(Path(name).absolute())), Path.cwd()
    shown = path.relative_to(project).as_posix() if path.is_relative_to(project) else str(path)
    if shown not in allowed and path.is_file() and not _belongs_to_toolchain(path, project):
        raise UntrackedRead(shown)


def _belongs_to_toolchain(path: Path, project: Path) -> bool:
    libraries = (entry for entry in sys.path if entry.endswith("-packages"))
    folders = map(
        Path, (sys.prefix, sys.base_prefix, str(ROOT), tempfile.tempdir or "/tmp", *libraries, *SYSTEM_FOLDERS)
    )
    in_project = path.is_relative_to(project)
    return any(path.is_relative_to(each) and not (in_project and project.is_relative_to(each)) for each in folders)
