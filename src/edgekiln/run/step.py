"""Runs one step, `python -m MODULE JOB_FILE SCRATCH`, in its toolchain."""

import os
import shutil
import signal
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import AlreadyReported, UserError
from edgekiln.packed import code_root
from edgekiln.run.process import run_tethered
from edgekiln.toolchain import local
from edgekiln.toolchain.engine import Engine, current_engine
from edgekiln.toolchain.sandbox import SCRATCH, container_command
from edgekiln.toolchain.sdk_image import find_sdk_image
from edgekiln.toolchain.spec import Toolchain

JOB_FILE = "job.json"
EXIT_USER_ERROR = 3
NEARLY_FULL_BYTES = 16 << 20

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")

FIXED_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUTF8": "1",
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # With a heap for each thread, each keeps its own high-water mark, and memory creeps up over a long run.
    "MALLOC_ARENA_MAX": "1",
}


def run_step(label: str, module: str, toolchain: Toolchain, scratch: Path) -> None:
    engine, project = current_engine(), toolchain.project
    if engine is None:
        prefix = str(local.ensure_environment(toolchain))
        say(f"{label}: {toolchain.name} toolchain, local runtime")
        variables = _variables(prefix, str(scratch)) | _import_path(project)
        variables |= {name: os.environ[name] for name in GPU_VARIABLES if toolchain.gpu and name in os.environ}
        shell, command = ["/bin/sh"], step_command(f"{prefix}/bin/python", module, str(scratch))
        status = run_tethered(shell, command, project, variables)
    else:
        image, base = _ready_image(engine, toolchain)
        say(f"{label}: {toolchain.name} toolchain, in {engine.program}{f' on {base}' if base else ''}")
        variables = _variables(toolchain.prefix, SCRATCH)
        if toolchain.sdk_image:
            del variables["PATH"]
        shell = container_command(engine, toolchain, image, scratch, variables)
        status = run_tethered(shell, step_command(f"{toolchain.prefix}/bin/python", module, SCRATCH), project)
    check_status(label, status, scratch, engine)


def host_variables(project: Path) -> dict[str, str]:
    """For the project's code on the host's own Python. The caller's variables stay, so that it finds pydantic."""
    import_path = _import_path(project, os.environ.get("PYTHONPATH", ""))
    return {**os.environ, **FIXED_VARIABLES, "PYTHONSAFEPATH": "", **import_path}


def step_command(python: str, module: str, scratch: str) -> list[str]:
    return [python, "-m", module, f"{scratch}/{JOB_FILE}", scratch]


def check_status(label: str, status: int, scratch: Path, engine: Engine | None = None) -> None:
    if status == EXIT_USER_ERROR:
        raise AlreadyReported
    if status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if status:
        raise UserError(f"{label} {_explain(status, scratch, engine)}")


def _ready_image(engine: Engine, toolchain: Toolchain) -> tuple[str, str]:
    """The image to run, and what it was built on."""
    if toolchain.sdk_image:
        return find_sdk_image(engine, toolchain), ""
    base = engine.base_of(toolchain.tag)
    if base is None:
        from edgekiln.toolchain.image import ensure_image

        ensure_image(engine, toolchain)
        base = engine.base_of(toolchain.tag)
    return toolchain.tag, base or ""


def _import_path(project: Path, inherited: str = "") -> dict[str, str]:
    """`python -m` finds a project's own stages/ in the working directory. Packed code lies elsewhere."""
    root = code_root(project)
    return {} if root == project else {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), inherited]))}


def _variables(prefix: str, scratch: str) -> dict[str, str]:
    return {
        **FIXED_VARIABLES,
        "PATH": f"{prefix}/bin:{SYSTEM_PATH}",
        "HOME": f"{scratch}/home",
        "TMPDIR": f"{scratch}/tmp",
        # Libraries ask for the user's name, and the caller's uid has none in an image.
        "USER": "edgekiln",
        "LANG": "C.UTF-8",
        "TZ": "UTC",
    }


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
