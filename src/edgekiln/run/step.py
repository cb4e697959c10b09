"""Runs the pipeline's code: a step in its toolchain, in a container or a local environment, or on the host."""

import os
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import AlreadyReported, UserError
from edgekiln.files import cache_root
from edgekiln.packed import runnable_code
from edgekiln.programs import capture
from edgekiln.progress import WATCHED, status_line
from edgekiln.run.job import JOB_FILE
from edgekiln.run.process import run_tethered
from edgekiln.toolchain import local
from edgekiln.toolchain.engine import ENGINES, Engine, current_engine, find_sdk_image, wanted_runtime
from edgekiln.toolchain.sandbox import SCRATCH, container_command
from edgekiln.toolchain.spec import Toolchain

EXIT_USER_ERROR = 3
NEARLY_FULL_BYTES = 16 << 20
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"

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


def run_step(
    label: str,
    module: str,
    toolchain: Toolchain,
    scratch: Path,
    output: int | None = None,
    once_started: Callable[[], None] | None = None,
) -> None:
    """What it prints goes to the file descriptor `output`, or else to standard error."""
    with status_line(label):
        engine, base = _engine_and_base(toolchain)
        if engine is None:
            prefix, shell = str(local.ensure_environment(toolchain)), ["/bin/sh"]
            variables = _variables(prefix, str(scratch)) | _import_path(toolchain.project)
            variables |= _gpu_variables(toolchain, "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
            command, where = _command(f"{prefix}/bin/python", module, str(scratch)), "local runtime"
        else:
            shell = _container(engine, toolchain, scratch)
            command = _command(f"{toolchain.prefix}/bin/python", module, SCRATCH)
            where = f"in {engine.program}{base and f' on {base}'}"
        if output is None:
            say(f"{label}: {toolchain.name} toolchain, {where}")
        status = run_tethered(shell, command, toolchain.project, None if engine else variables, output, once_started)
        _check_status(label, status, scratch, engine)


def is_ready(toolchain: Toolchain) -> bool:
    """Whether a step can start in it with nothing to build first."""
    engine = current_engine()
    return engine.has(toolchain.tag) if engine else local.is_ready(toolchain)


def run_on_host(label: str, module: str, project: Path, scratch: Path, output: int | None = None) -> None:
    command = _command(sys.executable, module, str(scratch))
    _check_status(label, run_tethered(["/bin/sh"], command, project, _host_variables(project), output), scratch)


def ask_pipeline(project: Path, module: str, *arguments: str, text: str = "") -> str:
    """What one of the pipeline's programs prints, given `text`. It runs on the host."""
    answer = capture([sys.executable, "-m", module, *arguments], project, text=text, env=_host_variables(project))
    if answer.returncode == EXIT_USER_ERROR:
        raise UserError(answer.stderr.strip().removeprefix("error: "))
    if answer.returncode:
        raise UserError(f"the pipeline's {module} failed:\n{answer.stderr.rstrip()}")
    return answer.stdout


def _check_status(label: str, status: int, scratch: Path, engine: Engine | None = None) -> None:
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


def _engine_and_base(toolchain: Toolchain) -> tuple[Engine | None, str]:
    """Gives the engine and the name of the image's base, after building the image if it is missing."""
    wanted = wanted_runtime()
    if wanted != "local" and not toolchain.sdk_image:
        # An engine that shows the image is running, so the usual case takes one call to it.
        first = Engine(ENGINES[0] if wanted == "auto" else wanted)
        if (base := first.base_of(toolchain.tag)) is not None:
            return first, base
    engine = current_engine()
    if engine is None or toolchain.sdk_image:
        return engine, ""
    if (base := engine.base_of(toolchain.tag)) is None:
        from edgekiln.toolchain.image import ensure_image

        ensure_image(engine, toolchain)
        base = engine.base_of(toolchain.tag)
    return engine, base or ""


def _container(engine: Engine, toolchain: Toolchain, scratch: Path) -> list[str]:
    image, variables = toolchain.tag, _variables(toolchain.prefix, SCRATCH)
    if toolchain.sdk_image:
        image = find_sdk_image(engine, toolchain)
        del variables["PATH"]
    variables |= _gpu_variables(toolchain, "CUDA_VISIBLE_DEVICES")
    return container_command(engine, toolchain, image, scratch, variables)


def _host_variables(project: Path) -> dict[str, str]:
    """The environment for the project's code on the host. It keeps the caller's, so that pydantic is found."""
    import_path = _import_path(project, os.environ.get("PYTHONPATH", ""))
    return {**os.environ, **FIXED_VARIABLES, "PYTHONSAFEPATH": "", "EDGEKILN_CACHE": str(cache_root()), **import_path}


def _command(python: str, module: str, scratch: str) -> list[str]:
    return [python, "-m", "stages.step", module, f"{scratch}/{JOB_FILE}", scratch]


def _gpu_variables(toolchain: Toolchain, *names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if toolchain.gpu and name in os.environ}


def _import_path(project: Path, inherited: str = "") -> dict[str, str]:
    """`python -m` finds a project's own stages/ in the working directory. Packed code lies elsewhere."""
    root = runnable_code(project)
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
        **({WATCHED: "1"} if WATCHED in os.environ else {}),
    }
