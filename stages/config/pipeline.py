"""A project's job files. Each holds all that one run of a stage needs, and nothing that should not rerun it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from stages.config.code import Code
from stages.config.common_stages import DATA, REPORT, model_work, report_work
from stages.config.params import Params
from stages.export.declaration import EXPORT, export_work
from stages.lib.declare.errors import UserError
from stages.lib.declare.stage import Memo, Step, Work
from stages.lib.step.job import PROTOCOL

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
        if work.advice:
            job["advice"] = work.advice
        if stage.memo and work.steps:
            job["memo"] = self._memo(stage.memo, job)
        if model:
            sections, tasks = [section] if section else [], [work.task["type"]] if work.task else []
        else:
            sections = [target.section for target in self.params.targets.values()]
            tasks = [each.task.type for each in self.params.models.values()]
        return job | {"code": self.code.record([step.module for step in work.steps], sections, tasks)}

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
