"""The real Core ML toolchains, in the host's cached local environments."""

import atexit
import os
import pickle
import subprocess
import sys
from functools import cache

from edgekiln.files import cache_folder, locked, sha256
from edgekiln.run.step import FIXED_VARIABLES
from edgekiln.toolchain import conda
from edgekiln.toolchain.local import READY, ensure_environment, install_locked
from edgekiln.toolchain.spec import Toolchain
from stages.lib.declare.errors import UserError
from tests.support.needs import need
from tests.support.project import REPOSITORY

TOOLCHAINS = ("coreml", "coreml-torch")


def python_of(name):
    """`apps` is no toolchain, but holds the runtimes that applications have."""
    if name == "apps":
        return _apps()
    toolchain = Toolchain.named(REPOSITORY, name)
    if toolchain.uses_conda:
        need(conda.diagnose(toolchain) is None, "micromamba")
    return ensure_environment(toolchain) / "bin/python"


def _apps():
    lock = REPOSITORY / "tests/litert/apps/requirements.txt"
    prefix = cache_folder("environments") / f"apps-{sha256(lock)[:16]}"
    with locked(prefix.with_suffix(".lock"), "making the tests' environment"):
        if not (prefix / READY).exists():
            uv = [sys.executable, "-m", "uv", "--quiet"]
            subprocess.run([*uv, "venv", "--no-project", "--clear", "--python", "3.11", prefix], check=True)
            install_locked(lock, prefix)
            (prefix / READY).touch()
    return prefix / "bin/python"


@cache
def _worker(toolchain, **variables):
    worker = subprocess.Popen(
        [python_of(toolchain), "-m", "tests.coreml.worker"],
        env=os.environ | FIXED_VARIABLES | {"PYTHONPATH": str(REPOSITORY)} | variables,
        cwd=REPOSITORY,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(worker.communicate)
    return worker


def call(function, *arguments, toolchain="coreml", cwd=REPOSITORY, **variables):
    """Calls a function of inside.py, or `MODULE:NAME`. What it prints and a UserError come through."""
    worker = _worker(toolchain, **variables)
    pickle.dump((function if ":" in function else f"tests.coreml.inside:{function}", arguments, cwd), worker.stdin)
    worker.stdin.flush()
    try:
        kind, result, printed = pickle.load(worker.stdout)
    except EOFError:
        _worker.cache_clear()  # Later tests get a new worker.
        raise AssertionError(f"The {toolchain} worker ended with status {worker.wait()} in {function}.") from None
    sys.stderr.write(printed)
    if kind == "mistake":
        raise UserError(result)
    assert kind == "result", result
    return result
