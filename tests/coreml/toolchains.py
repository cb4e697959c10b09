"""The real Core ML toolchains, in the host's cached local environments."""

import atexit
import os
import pickle
import subprocess
import sys
from functools import cache

from edgekiln.run.step import FIXED_VARIABLES
from edgekiln.toolchain import conda
from edgekiln.toolchain.local import ensure_environment
from edgekiln.toolchain.spec import Toolchain
from stages.lib.declare.errors import UserError
from tests.support.needs import need
from tests.support.project import REPOSITORY

TOOLCHAINS = ("coreml", "coreml-torch")


def python_of(name):
    toolchain = Toolchain.named(REPOSITORY, name)
    if toolchain.uses_conda:
        need(conda.diagnose(toolchain) is None, "micromamba")
    return ensure_environment(toolchain) / "bin/python"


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
    kind, result, printed = pickle.load(worker.stdout)
    sys.stderr.write(printed)
    if kind == "mistake":
        raise UserError(result)
    assert kind == "result", result
    return result
