"""Stops a user's function from reading a file that its stage does not depend on."""

import functools
import importlib.util
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stages.lib.declare.plugins import ROOT

SYSTEM_FOLDERS = ("/dev", "/etc", "/proc", "/sys", "/usr", "/System")
# Libraries that open files in C, out of Python's sight: the module, and the function that takes the path.
NATIVE_READERS = (("cv2", "imread"), ("onnxruntime", "InferenceSession"))

_running = threading.local()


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
