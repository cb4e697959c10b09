"""Makes exports without DVC, and runs them as their users would."""

import json
import os
import subprocess
import sys

import jsonschema
from ruamel.yaml import YAML

from stages.config.jobs import MODEL_STAGES
from tests.coreml.toolchains import python_of
from tests.support.project import REPOSITORY, step_in_process

# Nothing of this checkout may be found from an export, although this Python has it installed.
WITHOUT_EDGEKILN = """
import runpy, sys
sys.modules.update(dict.fromkeys(["edgekiln", "onnx", "onnx_ir", "ruamel", "pydantic", "faster_coco_eval"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def exported(project, name, forced=True, **options):
    """Builds the target and its export, in this process where a step's toolchain allows.

    It is `forced` as the command would do it, since a toy model seldom passes its verdict.
    """
    project.write_params(project.params | {"export": {name: options}})
    project.run_stages()
    jobs = {path.parent.name: path for path in (project.root / "build/config").glob(f"*/{name}.json")}
    job = json.loads(jobs["export-folder"].read_text())
    job["settings"]["export"]["forced"], model = forced, job["model"]
    if not (project.root / "build/models" / model).is_dir():
        project.run_stages(*(f"{stage.name}@{model}" for stage in MODEL_STAGES))
    jobs["export-folder"].write_text(json.dumps(job))
    built = (project.root / f"metrics/{name}.json").is_file()
    for stage in (stage for stage in YAML(typ="safe").load(REPOSITORY / "dvc.yaml")["stages"] if stage in jobs):
        if stage == "export-folder" or not (built or stage.startswith("benchmark")):
            project.run_stage(f"{stage}@{name}", _run_step)
    folder = project.root / "build/exports" / name
    jsonschema.validate(manifest(folder), json.loads((folder / "manifest.schema.json").read_text()))
    return folder


def _run_step(step, job_file, scratch):
    toolchain = step["toolchain"]["name"]
    if toolchain == "onnx" or toolchain.startswith("hailo"):
        return step_in_process(step, job_file, scratch)
    command = [python_of(toolchain), "-m", "stages.step", step["module"], job_file, scratch]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}, check=True)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def edit_manifest(folder, edit):
    content = manifest(folder)
    edit(content)
    (folder / "manifest.json").write_text(json.dumps(content))


def run_py(folder, *arguments, python=None, status=0, env=None):
    command = [python] if python else [sys.executable, "-c", WITHOUT_EDGEKILN]
    done = subprocess.run(
        [*command, folder / "run.py", *arguments],
        cwd=folder.parent,
        env=os.environ | {"PYTHONPATH": ""} | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def results(folder, *images, **options):
    return [json.loads(line) for line in run_py(folder, *images, **options).stdout.splitlines()]


def fresh_python(folder, place):
    """A new environment with only what the export asks for. test_link.py installs an export with pip itself."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--no-project", "--python", sys.executable, place], check=True)
    install = ["pip", "install", "--python", place, "-r", "requirements.txt", "-c", "constraints.txt"]
    subprocess.run([*uv, *install], cwd=folder, check=True)
    assert not list(place.glob("lib/*/site-packages/onnx")) + list(place.glob("lib/*/site-packages/*edgekiln*"))
    return place / "bin/python"
