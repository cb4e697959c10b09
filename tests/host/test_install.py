"""edgekiln as a team gets it: installed outside the checkout, and used as the tutorial says."""

import compileall
import os
import re
import shutil
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from tests.host.standin import REPOSITORY
from tests.host.team import at

pytestmark = pytest.mark.pipeline

UV = (sys.executable, "-m", "uv", "--quiet")


def install(requirement, folder):
    """A new environment with only what edgekiln asks for, at the tested versions. Gives the variables to use it."""
    pins = re.findall(r"^[\w.-]+==[^\\\n]+", (REPOSITORY / "requirements-dev.txt").read_text(), re.MULTILINE)
    subprocess.run([*UV, "venv", "--no-project", "--python", sys.executable, folder], check=True)
    (folder / "pins.txt").write_text("\n".join(pins))
    subprocess.run([*UV, "pip", "install", "--python", folder, "-c", "pins.txt", requirement], cwd=folder, check=True)
    assert not list(folder.glob("lib/*/site-packages/onnx*"))
    others = [part for part in os.environ["PATH"].split(os.pathsep) if not shutil.which("edgekiln", path=part)]
    # Otherwise every command would compile DVC again, and every `configure`, which writes no bytecode, pydantic.
    compileall.compile_dir(next(folder.glob("lib/*/site-packages/pydantic")), quiet=2)
    return {"PATH": os.pathsep.join([str(folder / "bin"), *others]), "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}


def assert_scored(project):
    assert project.metrics("model-int8")["sqnr_db"] > 10
    assert "model-int8" in (project.root / "report/index.html").read_text()


@pytest.mark.docker
def test_the_tutorial_from_a_built_wheel(sources, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    env = install(next(tmp_path.glob("*.whl")), tmp_path / "env") | {"EDGEKILN_RUNTIME": "docker"}
    tutorial = (REPOSITORY / "docs/tutorial.md").read_text()
    here, said = sources, []
    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", tutorial, re.MULTILINE | re.DOTALL):
        if kind == "yaml":
            params = here.root / "params.yaml"
            YAML().dump(YAML().load(params) | YAML().load(block), params)
        else:
            script = f"{block}printf '\\n%s' \"$PWD\""
            output, _, folder = here.run("bash", "-ec", script, env=env).stdout.rpartition("\n")
            here = at(tmp_path / folder)
            said.append(output)

    started, first, second, tried, restored, gated, verified, cloned, exported = said
    assert "Choices tried on your labels" in started
    assert "float_top1" in first and "in docker" in first
    assert "quantize@model-fp16 built" in second and "model-int8 built" not in second
    assert "Running stage 'quantize@model-int8'" in tried and "latency_ms" in tried
    assert "Running stage" not in restored + cloned
    assert "size_bytes" in gated
    assert "model-int8: identical" in verified
    assert_scored(at(here.root.parent / "teammate"))
    assert "gives the known outputs" in exported and '{"classes": [{"class": ' in exported


def test_a_first_build_from_a_git_url(sources, tmp_path):
    origin = at(tmp_path / "origin")
    for name in ("src", "stages", "docker"):
        origin.link(name, REPOSITORY / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", "dvc.yaml", ".gitignore"):
        origin.link(name, REPOSITORY / name)
    origin.run("git", "init", "-q")
    origin.commit()
    env = install(f"edgekiln @ git+{origin.root.as_uri()}", tmp_path / "env")
    shutil.rmtree(origin.root)

    sources.run("edgekiln", "init", "new", "--model", "model.onnx", "--images", "photos", env=env)
    project = at(sources.root / "new")
    project.run("dvc", "repro", env=env)
    assert_scored(project)
    assert project.run("edgekiln", "upgrade", env=env).stdout == "The pipeline is up to date.\n"
