"""Runs one step, `python -m stages.step MODULE JOB_FILE SCRATCH`, in its toolchain."""

import os
import shutil
import signal
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import AlreadyReported, UserError
from edgekiln.run.pythons import (
    FIXED_VARIABLES,
    JOB_FILE,
    contained_python,
    engine_and_base,
    host_python,
    host_variables,
    local_python,
)
from edgekiln.toolchain.engine import Engine
from edgekiln.toolchain.spec import Toolchain

__all__ = ["FIXED_VARIABLES", "JOB_FILE", "check_status", "host_variables", "run_on_host", "run_step"]

EXIT_USER_ERROR = 3
NEARLY_FULL_BYTES = 16 << 20


def run_step(label: str, module: str, toolchain: Toolchain, scratch: Path) -> None:
    engine, base = engine_and_base(toolchain)
    if engine is None:
        python, where = local_python(toolchain), "local runtime"
    else:
        python, where = contained_python(engine, toolchain), f"in {engine.program}{base and f' on {base}'}"
    say(f"{label}: {toolchain.name} toolchain, {where}")
    check_status(label, python(module, scratch, None), scratch, engine)


def run_on_host(label: str, module: str, project: Path, scratch: Path, output: int | None = None) -> None:
    check_status(label, host_python(project)(module, scratch, output), scratch)


def check_status(label: str, status: int, scratch: Path, engine: Engine | None = None) -> None:
    if status == EXIT_USER_ERROR:
        raise AlreadyReported
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status:
        raise UserError(f"{label} {_explain(status, scratch, engine)}")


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
