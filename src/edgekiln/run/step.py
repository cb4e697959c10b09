"""Runs one step, `python -m MODULE JOB_FILE SCRATCH`, in its toolchain."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import AlreadyReported, UserError
from edgekiln.packed import code_root
from edgekiln.run.bytecode import add_launcher
from edgekiln.run.pythons import (
    FIXED_VARIABLES,
    Python,
    contained_python,
    engine_and_base,
    host_python,
    host_variables,
    local_python,
)
from edgekiln.toolchain.engine import Engine
from edgekiln.toolchain.spec import Toolchain

__all__ = ["FIXED_VARIABLES", "JOB_FILE", "check_status", "host_variables", "run_on_host", "run_step"]

JOB_FILE = "job.json"
EXIT_USER_ERROR = 3
NEARLY_FULL_BYTES = 16 << 20


def run_step(label: str, module: str, toolchain: Toolchain, scratch: Path, code: list[str] | None = None) -> None:
    """`code` is the pipeline's files that the step can import, if its job lists them."""
    engine, base = engine_and_base(toolchain)
    if engine is None:
        python, where = local_python(toolchain), "local runtime"
    else:
        python, where = contained_python(engine, toolchain, base), f"in {engine.program}{base and f' on {base}'}"
    say(f"{label}: {toolchain.name} toolchain, {where}")
    check_status(label, _run_module(python, toolchain.project, module, scratch, code), scratch, engine)


def run_on_host(label: str, module: str, project: Path, scratch: Path, output: int | None = None) -> None:
    check_status(label, _run_module(host_python(project), project, module, scratch, None, output), scratch)


def check_status(label: str, status: int, scratch: Path, engine: Engine | None = None) -> None:
    if status == EXIT_USER_ERROR:
        raise AlreadyReported
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status:
        raise UserError(f"{label} {_explain(status, scratch, engine)}")


def _run_module(
    python: Python, project: Path, module: str, scratch: Path, code: list[str] | None, output: int | None = None
) -> int:
    def compile_in(folder: Path) -> int:
        return python.launch(folder, ["compile"], subprocess.DEVNULL)

    add_launcher(scratch, code_root(project), code, python.identity, compile_in)
    seen = python.scratch or str(scratch)
    return python.launch(scratch, ["run", module, f"{seen}/{JOB_FILE}", seen], output)


def _explain(status: int, scratch: Path, engine: Engine | None) -> str:
    if engine and (trouble := engine.trouble()):
        return f"was cut off, because {engine.program} stopped answering: {trouble}\nStart it, then run `dvc repro`."
    if shutil.disk_usage(scratch).free < NEARLY_FULL_BYTES:
        return "failed, and the disk is full. Free some space (`edgekiln prune`, `dvc gc`), then run `dvc repro`."
    if status == 128 + signal.SIGKILL:
        limit = os.environ.get("EDGEKILN_MEMORY") if engine else None
        remedy = f"Raise EDGEKILN_MEMORY, which is {limit}" if limit else "Give the machine or its VM more memory"
        return (
            "was killed. Unless someone stopped it, it ran out of memory. "
            f"{remedy}, run fewer stages at once, or use a smaller input size; then run `dvc repro`."
        )
    if engine and status in (125, 126, 127):
        return f"could not be started by {engine.program}, whose message is above. `edgekiln doctor` checks the engine."
    if status - 128 in set(signal.Signals):
        return f"was ended by {signal.Signals(status - 128).name}."
    return f"failed with exit status {status}."
