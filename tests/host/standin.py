"""A project whose stages are a few lines of Python, for testing the runner without DVC or a real toolchain."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from edgekiln.packed import PROTOCOL
from edgekiln.toolchain.spec import folder_hash

REPOSITORY = Path(__file__).parents[2]
EDGEKILN = [sys.executable, "-m", "edgekiln"]

ENTRY = "import runpy, sys\ndel sys.argv[0]\nrunpy.run_module(sys.argv[0], run_name='__main__')\n"
PRELUDE = """\
import json, os, sys, time
from pathlib import Path
job = json.loads(Path(sys.argv[1]).read_text())
scratch = Path(sys.argv[2])
out = scratch / "out/artifacts" / job["name"]
out.mkdir(parents=True, exist_ok=True)
"""

# The real toolchain's base, with nothing installed.
DOCKERFILE = """\
{base}
FROM ${{BASE}}
RUN python3 -m venv --without-pip /opt/env
"""


class StandIn:
    def __init__(self, root, runtime):
        self.root = root
        self.env = {"EDGEKILN_RUNTIME": runtime}
        self.write("dvc.yaml", "stages: {}\n")
        self.write("stages/__init__.py", f"PROTOCOL = {PROTOCOL}\n")
        self.write("stages/step.py", ENTRY)
        self.write("stages/config/__init__.py", "")
        shutil.copy(REPOSITORY / ".dvcignore", root)
        real = (REPOSITORY / "docker/onnx/Dockerfile").read_text().splitlines()
        self.write("docker/bare/Dockerfile", DOCKERFILE.format(base=next(x for x in real if x.startswith("ARG BASE="))))
        self.write("docker/bare/requirements.txt", "")

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def stage(self, *scripts, name="a", outputs=None, **toolchain):
        """Defines make@NAME, with one step a script. A script finds `job`, `scratch` and `out` defined."""
        toolchain = {"name": "bare", "sha256": folder_hash(self.root, "bare"), **toolchain}
        steps = []
        for index, script in enumerate(scripts):
            self.write(f"stages/{name}{index}.py", PRELUDE + textwrap.dedent(script))
            steps.append({"module": f"stages.{name}{index}", "toolchain": toolchain})
        needs = {"gpu": bool(toolchain.get("gpu")), "sdk": "sdk" in toolchain}
        outputs = outputs or [f"artifacts/{name}"]
        job = {"protocol": PROTOCOL, "name": name, "steps": steps, "inputs": [], "outputs": outputs, "needs": needs}
        self.write(f"build/config/make/{name}.json", json.dumps(job))

    def start(self, *arguments, prefix=(), **env):
        return subprocess.Popen(
            [*prefix, *EDGEKILN, *(arguments or ("run", "make", "a"))],
            cwd=self.root,
            env={**os.environ, **self.env, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, status=0, **options):
        return finish(self.start(*arguments, **options), status)

    def output(self, file="result", name="a"):
        return (self.root / "artifacts" / name / file).read_text()

    def wait_for_scratch_file(self, name):
        return wait_for(lambda: next(self.root.glob(f"build/.scratch/*/*/work/{name}"), None))


def finish(process, status=0):
    text, _ = process.communicate(timeout=600)
    assert process.returncode == status, text
    return text


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def containers_of(project):
    command = ["docker", "ps", "--all", "--quiet", "--filter", f"label=edgekiln.project={project}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
