"""The Pythons that a step can run on: a toolchain's, in a container or a local environment, or the host's own."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from edgekiln.files import cache_root
from edgekiln.packed import code_root
from edgekiln.run.process import run_tethered
from edgekiln.toolchain import local
from edgekiln.toolchain.engine import ENGINES, Engine, current_engine, wanted_runtime
from edgekiln.toolchain.sandbox import SCRATCH, container_command
from edgekiln.toolchain.sdk_image import find_sdk_image
from edgekiln.toolchain.spec import Toolchain

JOB_FILE = "job.json"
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


Python = Callable[[str, Path, int | None], int]
"""Runs a step, given its module, the scratch folder and where its output goes. Gives the exit status."""


def engine_and_base(toolchain: Toolchain) -> tuple[Engine | None, str]:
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


def contained_python(engine: Engine, toolchain: Toolchain) -> Python:
    image, variables = toolchain.tag, _variables(toolchain.prefix, SCRATCH)
    if toolchain.sdk_image:
        image = find_sdk_image(engine, toolchain)
        del variables["PATH"]
    variables |= _gpu_variables(toolchain, "CUDA_VISIBLE_DEVICES")

    def launch(module: str, scratch: Path, output: int | None) -> int:
        shell = container_command(engine, toolchain, image, scratch, variables)
        command = _command(f"{toolchain.prefix}/bin/python", module, SCRATCH)
        return run_tethered(shell, command, toolchain.project, output=output)

    return launch


def local_python(toolchain: Toolchain) -> Python:
    prefix = local.ensure_environment(toolchain)
    more = _import_path(toolchain.project) | _gpu_variables(toolchain, "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
    program = prefix / "bin/python"
    return _plain_python(str(program), toolchain.project, lambda path: _variables(str(prefix), path) | more)


def host_python(project: Path) -> Python:
    return _plain_python(sys.executable, project, lambda _: host_variables(project))


def host_variables(project: Path) -> dict[str, str]:
    """The environment for the project's code on the host. It keeps the caller's, so that pydantic is found."""
    import_path = _import_path(project, os.environ.get("PYTHONPATH", ""))
    return {**os.environ, **FIXED_VARIABLES, "PYTHONSAFEPATH": "", "EDGEKILN_CACHE": str(cache_root()), **import_path}


def _plain_python(program: str, project: Path, variables: Callable[[str], dict[str, str]]) -> Python:
    def launch(module: str, scratch: Path, output: int | None) -> int:
        command = _command(program, module, str(scratch))
        return run_tethered(["/bin/sh"], command, project, variables(str(scratch)), output)

    return launch


def _command(python: str, module: str, scratch: str) -> list[str]:
    return [python, "-m", "stages.step", module, f"{scratch}/{JOB_FILE}", scratch]


def _gpu_variables(toolchain: Toolchain, *names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if toolchain.gpu and name in os.environ}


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
