"""Every job of a project."""

from collections.abc import Iterator, Mapping

from stages.config.jobs import JobMaker, JobSpec, Step
from stages.config.params import Params
from stages.targets.hailo.levels import FEWEST_IMAGES


def all_jobs(params: Params, toolchain_hashes: Mapping[str, str]) -> Iterator[JobSpec]:
    for name, model in params.models.items():
        yield from _model_jobs(params, name, JobMaker(toolchain_hashes, name, name, model))
    for name, target in params.targets():
        model = params.models[target.model]
        yield from target.jobs(name, model, JobMaker(toolchain_hashes, name, target.model, model))
    yield _report_job(params, JobMaker(toolchain_hashes))


def _model_jobs(params: Params, name: str, make: JobMaker) -> Iterator[JobSpec]:
    model = params.models[name]
    targets = {key: target for key, target in params.targets() if target.model == name}
    folder = f"build/models/{name}"

    plan = model.model_dump(mode="json", exclude={"preprocess", "inputs", "task"}) | {
        "exif": model.preprocess.exif,
        "functions": {str(key[0]): path for key, path in model.functions().items()},
        "files": {key: targets[key].files() for key in sorted(targets)},
        "hailo_levels": {
            key: target.optimization_level
            for key, target in sorted(params.hailo.items())
            if key in targets and FEWEST_IMAGES[target.optimization_level] > 1
        },
    }
    yield make("plan", [Step("stages.plan")], [f"{folder}/plan"], plan, task=model.labels is not None)

    prepare = {
        "size": model.preprocess.size,
        "layout": model.preprocess.layout,
        "channels": 1 if model.preprocess.color == "gray" else 3,
        "inputs": model.inputs,
    }
    yield make("prepare", [Step("stages.prepare")], [f"{folder}/graph"], prepare)

    needed = any(target.needs_statistics() for target in targets.values())
    steps = [Step("stages.calibrate")] if needed else []
    yield make("calibrate", steps, [f"{folder}/statistics"], {}, preprocess=needed)


def _report_job(params: Params, make: JobMaker) -> JobSpec:
    settings = {
        "models": {name: {"task": model.task.model_dump(mode="json")} for name, model in params.models.items()},
        "targets": {name: {"section": target.section, "model": target.model} for name, target in params.targets()},
        "gates": params.model_dump(mode="json", include={"gates"}, exclude_none=True)["gates"],
    }
    return make("report", [Step("stages.report")], ["report"], settings)
