"""Runs the model in this folder, after `pip install -r requirements.txt`.

    python run.py IMAGE     prints the results as JSON, in the image's own pixels
    python run.py --check   exits 1 unless the known input gives the known outputs
    python run.py --time    prints the latency, for `edgekiln measure --from`

From Python:

    load = runpy.run_path("FOLDER/run.py")["load"]
    with load(threads=4) as model:
        print(model("photo.jpg"))

The code under stages/ is the code that scored the model, and manifest.json has its settings.
"""

import builtins
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stages.export.device.model import Model

FOLDER = Path(__file__).absolute().parent
OLDEST_PYTHON = (3, 10)
PACKAGE = "stages"
# ONNX Runtime reports its use to Microsoft unless this is set while it loads.
NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


def load(threads: int = 1) -> "Model":
    """Raises an error for an export whose verdict fails, unless it was forced."""
    with _without_telemetry():
        model: Model = _Code().module("stages.export.device.model").Model(FOLDER, threads)
    return model


class _Code:
    """This folder's `stages`, imported with no part of the program's own import system.

    So it needs no entry in `sys.path`, leaves none in `sys.modules`, and writes no bytecode, and one program can hold
    several exports beside a `stages` of its own.
    """

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._lock = threading.RLock()

    def module(self, name: str) -> Any:
        with self._lock:
            parent, _, last = name.rpartition(".")
            package = self.module(parent) if parent else None
            if name not in self._modules:
                self._execute(name)
                if package:
                    setattr(package, last, self._modules[name])
            return self._modules[name]

    def _execute(self, name: str) -> None:
        if (file := _file_of(name)) is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        module = self._modules[name] = ModuleType(f"export{id(self):x}_{name}")
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        vars(module).update(__file__=str(file), __package__=package, __builtins__=self._builtins)
        # `dataclasses` looks a class's module up there while the class is made.
        sys.modules[module.__name__] = module
        try:
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self._modules[name]
            raise
        finally:
            del sys.modules[module.__name__]

    def _import(
        self,
        name: str,
        globals: "Mapping[str, Any] | None" = None,
        locals: object = None,
        fromlist: "Sequence[str] | None" = (),
        level: int = 0,
    ) -> Any:
        if level and globals:
            name = importlib.util.resolve_name("." * level + name, globals["__package__"])
        if name.partition(".")[0] != PACKAGE:
            return __import__(name, fromlist=fromlist or ())
        module = self.module(name)
        for each in fromlist or ():
            if not hasattr(module, each) and _file_of(f"{name}.{each}"):
                self.module(f"{name}.{each}")
        return module if fromlist else self.module(PACKAGE)


def _file_of(module: str) -> "Path | None":
    path = FOLDER.joinpath(*module.split("."))
    return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """A program that has set the variable itself keeps its choice."""
    if NO_TELEMETRY in os.environ:
        yield
        return
    os.environ[NO_TELEMETRY] = "1"
    try:
        yield
    finally:
        os.environ.pop(NO_TELEMETRY, None)


def main() -> int:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"error: this needs Python 3.10 or later, and {sys.executable} is {sys.version.split()[0]}.")
    os.environ[NO_TELEMETRY] = "1"
    try:
        code = _Code()
        code.module(PACKAGE).OWN_PROCESS = True
        return int(code.module("stages.export.device.cli").main(FOLDER))
    except ImportError as error:
        if (error.name or "").partition(".")[0].endswith(PACKAGE):
            sys.exit(f"error: {FOLDER / PACKAGE} is not whole ({error}). Copy the whole export again.")
        sys.exit(f"error: {error}. Install what {FOLDER / 'requirements.txt'} lists, with `pip install -r`.")


if __name__ == "__main__":
    sys.exit(main())
