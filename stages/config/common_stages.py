"""The stages that every project has, whatever its targets."""

from typing import Any

from stages.config.gates import measured
from stages.config.params import Params
from stages.lib.declare.stage import (
    CALIBRATION,
    FLOAT_CHECKED,
    GRAPH,
    HOLDOUT,
    MASKS,
    PRIVATE,
    SOURCE,
    STATISTICS,
    Stage,
    Step,
    Work,
)
from stages.lib.declare.target import Target
from stages.plan.settings import PlanSettings
from stages.prepare.settings import PrepareSettings
from stages.report.settings import ReportSettings
from stages.verdict.settings import ModelEntry, TargetEntry

DATA = "data"
NOT_PLANNED = ("preprocess", "inputs", "open_axes", "task", "unconfirmed")
PLAN = Stage("plan", [DATA], ["build/models/{model}/plan", PRIVATE])
PREPARE = Stage("prepare", [SOURCE], [GRAPH])
# Its output never changes. Stages depend on it only so that they wait for it, and none is rerun because of it.
CHECK_FLOAT = Stage("check-float", [GRAPH, HOLDOUT, MASKS], [FLOAT_CHECKED])
CALIBRATE = Stage("calibrate", [GRAPH, CALIBRATION, FLOAT_CHECKED], [STATISTICS])
MODEL_STAGES = (PLAN, PREPARE, CHECK_FLOAT, CALIBRATE)
# Files, so that DVC leaves alone whatever the user saves beside them.
REPORT = Stage("report", ["build/results", "metrics"], ["report/index.html", "report/shared.html"])


def model_work(params: Params, name: str) -> list[Work]:
    model, preprocess = params.models[name], params.models[name].preprocess
    targets = {key: target for key, target in sorted(params.targets.items()) if target.settings.model == name}
    exported = [spec for spec in (preprocess.function, model.task.function) if spec]
    plan = PlanSettings(
        **{key: value for key, value in vars(model).items() if key not in NOT_PLANNED},
        image_inputs=model.image_inputs,
        alpha=preprocess.channels == 4,
        exif=preprocess.exif,
        functions={".".join(map(str, key)): path for key, path in model.functions().items()},
        exported_functions=exported,
        all_samples=_files_of_models(params, "images", "holdout") if exported else {},
        all_labels=_files_of_models(params, "labels") if exported else {},
        files={key: target.files() for key, target in targets.items()},
        sample_minimums={key: least for key, target in targets.items() if (least := target.sample_minimum())},
    )
    prepare = PrepareSettings.for_model(preprocess, model.inputs, model.image_inputs, sorted(set(model.open_axes)))
    check = Work(CHECK_FLOAT, [Step("stages.lib.scoring.check_float")], preprocess=True, task=model.task.to_json())
    calibrated = any(target.needs_statistics() for target in targets.values())
    return [
        Work(PLAN, [Step("stages.plan")], plan.to_json(), task=model.task.for_labels() if model.labels else None),
        Work(PREPARE, [Step("stages.prepare")], prepare.to_json()),
        check if model.labels and targets else Work(CHECK_FLOAT, []),
        Work(CALIBRATE, [Step("stages.calibrate")] if calibrated else [], preprocess=calibrated),
    ]


def _files_of_models(params: Params, *keys: str) -> dict[str, str]:
    files = ((name, key, path) for name, model in sorted(params.models.items()) for key, path in model.files().items())
    return {".".join(map(str, ("models", name, *key))): path for name, key, path in files if key[0] in keys}


def report_work(params: Params) -> Work:
    models = {
        name: ModelEntry(task={"type": model.task.type}, metrics={}, unconfirmed=[*model.unconfirmed])
        for name, model in params.models.items()
    }
    for target in params.targets.values():
        models[target.settings.model].metrics.update(
            {metric.name: metric for metric in measured(target, params.gates.get(target.name, {}))}
        )
    settings = ReportSettings(
        models=models,
        targets={name: _target_entry(target, params) for name, target in params.targets.items()},
        gates=params.gates,
        page=params.page,
    )
    return Work(REPORT, [Step("stages.report")], settings.to_json())


def _target_entry(target: Target[Any], params: Params) -> TargetEntry:
    return TargetEntry(
        section=target.section,
        model=target.settings.model,
        title=target.title,
        details=target.details(),
        advice=target.advice(),
        reproducible=target.reproducible,
        caveat=target.caveat,
        caveat_when=dict(target.caveat_when),
        metrics=[metric.name for metric in measured(target, params.gates.get(target.name, {}))],
        metric_files=[path.format(name=target.name) for stage in target.stages for path in stage.metrics],
    )
