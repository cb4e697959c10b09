"""The user's own `FILE.py:NAME`."""

import sys
import threading
import traceback
import types
from collections.abc import Callable, Mapping
from typing import Any

from stages.lib.core.errors import UserError, suggest
from stages.lib.core.files import checked_bytes


def load_function(spec: str, planned: Mapping[str, Any]) -> Callable[..., Any]:
    """Whatever it raises becomes a message with the line of the user's file. Calls take turns across threads."""
    file, _, name = spec.rpartition(":")
    source = checked_bytes(planned[file])
    module = sys.modules[f"user:{file}"] = types.ModuleType(f"user:{file}")
    module.__file__ = file
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise _failure(file, error) from None
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{file} has no function {name!r}.{suggest(name, vars(module))}")
    lock = threading.Lock()

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            with lock:
                return function(*arguments, **keywords)
        except Exception as error:
            raise _failure(file, error) from None

    return call


def _failure(file: str, error: Exception) -> UserError:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    where = f"{file}:{lines[-1]}" if lines else file
    hint = " It may import only what the toolchain holds: see docker/onnx." if isinstance(error, ImportError) else ""
    return UserError(f"{where}: {type(error).__name__}: {error}.{hint}")
