"""An artifact does not depend on the folder, the threads, the order of sets, or the CPU."""

import os
import platform
import shutil
import sys

import pytest

from tests.quantize.building import build_targets
from tests.quantize.networks import FAMILIES
from tests.support.needs import need
from tests.support.project import REPOSITORY, Project

TARGETS = {
    "auto": {},
    "listed": {"keep_float": [], "method": "entropy"},
    "reach": {"reach": {"sqnr_db": 30}},
    "dynamic": {"mode": "dynamic"},
    "half": {"mode": "fp16"},
}
REBUILD = """
import sys
from tests.support.project import Project
Project(sys.argv[1]).build(*sys.argv[2:], skip=("evaluate", "benchmark"))
"""

pytestmark = pytest.mark.pipeline


def files(project, names):
    paths = (path for name in names for path in sorted((project.root / "artifacts" / name).iterdir()))
    return {str(path.relative_to(project.root)): path.read_bytes() for path in paths}


def rebuilt(project, names, *prefix, **env):
    """In another folder and another process."""
    other = Project(project.root.with_name("another földer"))
    other.link("data", project.root / "data")
    other.write_params(project.params)
    other.run(*prefix, sys.executable, "-c", REBUILD, other.root, *names, env={"PYTHONPATH": str(REPOSITORY)} | env)
    return files(other, names)


@pytest.mark.parametrize(
    ("family", "cores", "names"),
    [("transformer", 1, ["auto", "dynamic"]), ("detector", 2, ["listed", "reach", "half"])],
)
def test_threads_folders_and_linear_algebra_kernels_change_no_byte(project, family, cores, names):
    need(shutil.which("taskset"), "taskset")
    build_targets(project, FAMILIES[family](), **{name: TARGETS[name] for name in names})
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    env = {"PYTHONHASHSEED": str(cores), "OPENBLAS_NUM_THREADS": str(cores), "OPENBLAS_CORETYPE": "Nehalem"}
    assert rebuilt(project, names, "taskset", "-c", allowed, **env) == files(project, names)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates an older x86 CPU with this Python")
def test_an_avx2_cpu_builds_the_same_bytes(project):
    need(shutil.which("qemu-x86_64"), "qemu-user")
    names = ["auto", "listed"]
    build_targets(project, FAMILIES["detector"](16, 4), **{name: TARGETS[name] for name in names})
    assert rebuilt(project, names, "qemu-x86_64", "-cpu", "Haswell") == files(project, names)
