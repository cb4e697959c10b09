import compileall
import gc
import os
import py_compile
import subprocess
import sys
from functools import cache
from pathlib import Path

# As the host sets it for a step, and before numpy loads. Idle BLAS threads spin, which nearly doubles the CPU time.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import pytest
from hypothesis import HealthCheck, settings

from tests.support.needs import need
from tests.support.project import Project
from tests.support.zoo import ZOO

os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# DVC runs each stage through $SHELL, and shells differ in how they pass signals on.
os.environ["SHELL"] = "/bin/sh"
os.environ.setdefault("DVC_NO_ANALYTICS", "1")
for role in ("AUTHOR", "COMMITTER"):
    os.environ[f"GIT_{role}_NAME"], os.environ[f"GIT_{role}_EMAIL"] = "tests", "tests@example.invalid"

# At the default threshold, a twentieth of the time goes to scanning the many libraries that a worker has loaded.
gc.set_threshold(50_000)

# As an install would. With PYTHONDONTWRITEBYTECODE set, each of the many commands would compile the host again.
compileall.compile_dir(
    Path(__file__).parents[1] / "src", quiet=2, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@cache
def docker_answers():
    try:
        return subprocess.run(["docker", "version"], capture_output=True, timeout=60).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("docker"):
        need(docker_answers(), "a Docker engine")
    if item.get_closest_marker("zoo"):
        need(ZOO.is_dir(), f"the zoo of models and images at {ZOO} (set EDGEKILN_ZOO)")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "zoo" in getattr(item, "fixturenames", ()):
            item.add_marker("zoo")
    # Then one worker builds the images while the others run what needs none, and nobody waits for a build.
    items.sort(key=lambda item: not item.get_closest_marker("docker"))


@pytest.fixture
def zoo():
    return ZOO


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
