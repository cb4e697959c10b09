"""Runs Core ML stages without DVC or a container: their onnx steps in this process, the rest in their toolchain."""

from pathlib import Path

from stages.lib.step.job import Job
from tests.coreml.toolchains import call
from tests.support.models import classifier
from tests.support.project import step_in_process

CLASSES = 200


def run_stage(project, address):
    """`configure` must have run."""
    project.run_stage(address, step_in_its_toolchain)


def step_in_its_toolchain(step, job_file, scratch):
    if (toolchain := step["toolchain"]["name"]) == "onnx":
        step_in_process(step, job_file, scratch)
    else:
        call(f"{step['module']}:main", Job.load(job_file, scratch), toolchain=toolchain, cwd=Path.cwd())


def build(project, *names, evaluate=True):
    """These `coreml` targets, or all, from params.yaml on."""
    project.run_stages()
    targets = project.read_json("build/config/report.json")["settings"]["targets"]
    names = names or list(targets)
    models = dict.fromkeys(targets[name]["model"] for name in names)
    project.run_stages(*(f"{stage}@{model}" for model in models for stage in ("plan", "prepare")))
    for name in names:
        for stage in ("coreml", "evaluate-coreml")[: 1 + evaluate]:
            run_stage(project, f"{stage}@{name}")


def package_of(project, name):
    return project.root / "artifacts" / name / "model.mlpackage"


def checks_of(project, name):
    return project.read_json(f"build/coreml/{name}/parity.json")["checks"]


def tiny_project(project, targets, model=None, **settings):
    """One model, `m`, with ten pictures. By default a classifier, with one layer that is large enough to compress."""
    entry = {
        "onnx": project.add_model("data/m.onnx", model or classifier(classes=CLASSES)),
        "images": project.add_images("data/images", 10),
    }
    entry = {key: value for key, value in (entry | settings).items() if value is not None}
    project.write_params({"models": {"m": entry}, "coreml": {name: {"model": "m"} | targets[name] for name in targets}})
    return project
