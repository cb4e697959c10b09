"""A project's job files, and the stages that every project has, whatever its targets.

A job file holds all that one run of a stage needs, and nothing that should not rerun it.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from stages import PROTOCOL
from stages.config.code import Code
from stages.config.params import Params, measured
from stages.export.declaration import EXPORT, export_work
from stages.lib.declare.errors import UserError
from stages.lib.declare.model import Model
from stages.lib.declare.stage import (
    CALIBRATION,
    FLOAT_CHECKED,
    GRAPH,
    HOLDOUT,
    MASKS,
    PRIVATE,
    SOURCE,
    STATISTICS,
    Memo,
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

JobSpec = dict[str, Any]


def all_jobs(
    params: Params, toolchain_hashes: Mapping[str, str], export: Mapping[str, Any] | None = None
) -> Iterator[JobSpec]:
    """`export` is one that a command asks for, which need not be in params.yaml: its `name`, and its options."""
    writer = _JobWriter(params, toolchain_hashes)
    for name in params.models:
        yield from (writer.job(work, name, name) for work in model_work(params, name))
    for name, target in params.targets.items():
        yield from (writer.job(work, name, target.settings.model, target.section) for work in target.jobs())
    exports = {name: settings.to_json() for name, settings in params.exports.items()}
    if export:
        exports[export["name"]] = {key: value for key, value in export.items() if key != "name"}
    report = report_work(params)
    for name, options in exports.items():
        target = params.targets[name]
        work = export_work(target, writer.code.record, report.settings, **options)
        yield writer.job(work, name, target.settings.model, target.section)
    yield writer.job(report)


@dataclass(frozen=True)
class _JobWriter:
    params: Params
    toolchain_hashes: Mapping[str, str]
    code: Code = field(default_factory=Code)

    def job(self, work: Work, name: str = "", model: str = "", section: str = "") -> JobSpec:
        stage = work.stage
        job: JobSpec = {
            "protocol": PROTOCOL,
            "stage": stage.name,
            "name": name,
            "model": model,
            "section": section,
            "steps": [{"module": step.module, "toolchain": self._toolchain(step)} for step in work.steps],
            "inputs": [path.format(name=name, model=model) for path in stage.inputs],
            "outputs": [path.format(name=name, model=model) for path in stage.written],
            "needs": {
                "gpu": any(step.options.get("gpu") for step in work.steps),
                "sdk": any("sdk" in step.options for step in work.steps),
                "quiet": stage.quiet,
                "data": DATA in stage.inputs,
                "review": stage.name in (REPORT.name, EXPORT.name),
            },
            "settings": work.settings,
        }
        if work.preprocess:
            job["preprocess"] = self.params.models[model].preprocess.to_json()
        if work.task:
            job["task"] = work.task
        if stage.memo and work.steps:
            job["memo"] = self._memo(stage.memo, job)
        if model:
            sections, tasks = [section] if section else [], [work.task["type"]] if work.task else []
        else:
            sections = [target.section for target in self.params.targets.values()]
            tasks = [each.task.type for each in self.params.models.values()]
        modules = [module for step in work.steps for module in ("stages.step", step.module)]
        return job | {"code": self.code.record(modules, sections, tasks)}

    def _memo(self, memo: Memo, job: JobSpec) -> dict[str, Any]:
        settings = [job["settings"].get(key) for key in memo.settings]
        code = self.code.record([f"stages.{memo.module}"], [], [])
        recipe = [code, job["steps"][0]["toolchain"], job.get("preprocess"), settings]
        return {
            "recipe": hashlib.sha256(json.dumps(recipe).encode()).hexdigest(),
            "inputs": [path.format(name=job["name"], model=job["model"]) for path in memo.inputs],
        }

    def _toolchain(self, step: Step) -> dict[str, Any]:
        if step.toolchain not in self.toolchain_hashes:
            raise UserError(f"docker/{step.toolchain}/ is missing. Run `edgekiln upgrade` to restore it.")
        return {"name": step.toolchain, "sha256": self.toolchain_hashes[step.toolchain], **step.options}


def model_work(params: Params, name: str) -> list[Work]:
    model, preprocess = params.models[name], params.models[name].preprocess
    targets = {key: target for key, target in sorted(params.targets.items()) if target.settings.model == name}
    exported = [spec for spec in (preprocess.function, model.task.function) if spec]
    plan = PlanSettings(
        **{key: value for key, value in vars(model).items() if key not in NOT_PLANNED},
        image_inputs=model.image_inputs,
        alpha=preprocess.channels == 4,
        exif=preprocess.exif,
        white=preprocess.white,
        in_order=any(isinstance(each, dict) and "from" in each for each in model.inputs.values()),
        functions={".".join(map(str, key)): path for key, path in model.functions().items()},
        exported_functions=exported,
        all_samples=_files_of_models(params, "images", "holdout") if exported else {},
        all_labels=_files_of_models(params, "labels") if exported else {},
        files={key: target.files() for key, target in targets.items()},
        holds_names={key: target.holds_class_names for key, target in targets.items()},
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
        name: ModelEntry(
            task={"type": model.task.type}, metrics={}, unconfirmed=[*model.unconfirmed], keys=_keys(model)
        )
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


def _keys(model: Model) -> list[str]:
    keys = model.to_json()
    return [*keys, *(f"{section}.{key}" for section in ("preprocess", "task") for key in keys[section])]


def _target_entry(target: Target[Any], params: Params) -> TargetEntry:
    return TargetEntry(
        section=target.section,
        model=target.settings.model,
        title=target.title,
        details=target.details(),
        advice=target.advice(),
        smaller=target.smaller(),
        quicker=target.quicker(),
        float_twin=target.settings.to_json("cut", "input", "nms"),
        keys=[*target.settings.to_json()],
        reproducible=target.reproducible,
        caveat=target.caveat,
        caveat_when=dict(target.caveat_when),
        metrics=[metric.name for metric in measured(target, params.gates.get(target.name, {}))],
        metric_files=[path.format(name=target.name) for stage in target.stages for path in stage.metrics],
    )
