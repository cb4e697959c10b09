"""The one entry of a step: `python -m stages.step MODULE JOB_FILE SCRATCH` calls the module's `main(job)`.

It turns a user's mistake into one message, checks that the job's hash covers the code that the step used, and defers
a slow import. All of that changes the whole process, so no other module imports this one, and no export holds it.
"""

import atexit
import errno
import gc
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from stages.lib.declare.errors import UserError, listing
from stages.lib.declare.plugins import ROOT
from stages.lib.step.console import say
from stages.lib.step.job import EXIT_USER_ERROR, Job

EXIT_INTERRUPTED = 130
POLL_SECONDS = 0.01
# onnx-ir puts these functions of SymPy in a table as it loads, and later calls them.
TABLED = ("Max", "Min", "Mod", "floor", "sqrt")


def run_step(module: str, job_file: str, scratch: str) -> None:
    """Only a bug gets a traceback."""
    opened = _watch_opened_files()
    defer_sympy()
    # Otherwise Python looks through every library's objects for garbage, several times, just before it exits.
    atexit.register(gc.freeze)
    _wait_if_held(module, Path(job_file).with_suffix(".held"))
    job = Job.load(Path(job_file), Path(scratch))
    try:
        main_of(module)(job)
        _check_code(job, opened)
    except UserError as error:
        _fail(job, str(error))
    except MemoryError:
        _fail(job, "out of memory. Give the machine or the container engine more, or use a smaller input size.")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _fail(job, "the disk is full. Free some space (`edgekiln prune`, `dvc gc`), then run `dvc repro` again.")
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def _wait_if_held(module: str, held: Path) -> None:
    """The host may start a step before its inputs or its memo are there, so that it can load its libraries."""
    if held.exists():
        # It is raised again when the step runs.
        with suppress(UserError):
            main_of(module)
    while held.exists():
        time.sleep(POLL_SECONDS)


def main_of(name: str) -> Callable[[Job], None]:
    """A package has it in its `__main__.py`."""
    module = importlib.import_module(name)
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{name}.__main__")
    if not callable(main := getattr(module, "main", None)):
        raise UserError(f"{module.__name__.replace('.', '/')}.py is a step, so it must define `main(job)`.")
    return main


def _fail(job: Job, message: str) -> NoReturn:
    where = f"{job.stage}@{job.name}: " if job.name else ""
    say(f"error: {where}{message}")
    sys.exit(EXIT_USER_ERROR)


def _watch_opened_files() -> set[str]:
    """Gives a set that gains each file that this process opens and that may be the pipeline's own."""
    opened: set[str] = set()

    def note(event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and ROOT.name in str(arguments[0]):
            opened.add(os.path.abspath(str(arguments[0])))  # noqa: PTH100 (this runs for every file that Python opens)

    sys.addaudithook(note)
    return opened


def _check_code(job: Job, opened: Iterable[str]) -> None:
    """Raises UserError if the step used a file of the pipeline that its job's hash leaves out."""
    if not job.code:
        return
    imported = {getattr(module, "__file__", None) for name, module in list(sys.modules.items()) if name[:6] == "stages"}
    root, paths = ROOT.resolve(), {Path(file).resolve() for file in (*imported, *opened) if file}
    used = {
        f"stages/{path.relative_to(root).as_posix()}"
        for path in paths
        if path.is_relative_to(root) and path.suffix != ".pyc" and path.is_file()
    }
    if missed := sorted(used - set(job.code["files"])):
        raise UserError(
            f"this stage used {listing(missed)}, which edgekiln could not tell from the source, so an edit there would "
            "not rerun it. Import a module with a plain `import`, or spell out a data file's name where it is read."
        )


def defer_sympy() -> None:
    """Keeps onnx-ir from importing SymPy until it needs it, which saves a step more than all its other imports take.

    onnx-ir uses SymPy only for arithmetic on symbolic dimensions. No other library sees the stand-in.
    """
    sys.meta_path.insert(0, _OnnxIrFinder())


class _SymPyOnFirstUse(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in TABLED:
            return lambda *arguments: getattr(self._real(), name)(*arguments)
        return getattr(self._real(), name)

    def _real(self) -> ModuleType:
        self.withdraw()
        return importlib.import_module("sympy")

    def withdraw(self) -> None:
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]


class _OnnxIrLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        stand_in = _SymPyOnFirstUse("sympy")
        sys.modules.setdefault("sympy", stand_in)
        try:
            super().exec_module(module)
        finally:
            stand_in.withdraw()


class _OnnxIrFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "onnx_ir" else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _OnnxIrLoader(name, spec.origin)
        return spec


if __name__ == "__main__":
    run_step(*sys.argv[1:])
