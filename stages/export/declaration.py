"""The job that exports a target. It runs the known input through the step that scores that target."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from stages.export.settings import ExportJob
from stages.lib.declare.errors import UserError
from stages.lib.declare.stage import ARTIFACT, METRICS, Stage, Step, Work, scoring_steps
from stages.lib.declare.target import Target

RecordCode = Callable[[list[str], list[str], list[str]], dict[str, Any]]
"""`Code.record`, which finds the files that some modules can run."""

EXPORT_SECTION = "export"
# It is not called `export`, because users give that name to a stage of their own, which writes the ONNX file.
# dvc.yaml cannot look up a target's model from this section, so the stage depends on every model's folder.
# Nor can it name files that only some targets have, and the verdict reads their timings and their devices' records.
EXPORT = Stage("export-folder", [ARTIFACT, "metrics", "build/models"], ["build/exports/{name}"])


def export_work(
    target: Target[Any],
    record_code: RecordCode,
    judging: Mapping[str, Any],
    with_float: bool,
    with_holdout: bool = False,
    verdict: dict[str, Any] | None = None,
    forced: bool = False,
) -> Work:
    """`judging` is the project's `VerdictSettings`. Only a command gives the last three.

    `with_holdout` is for `edgekiln measure`: it adds a last step, which scores what a device gave.
    """
    section, task = target.section, target.model.task
    scoring = next((work for work in target.jobs() if work.task and METRICS in work.stage.metrics), None)
    if with_holdout and not (scoring and (target.model.holdout or target.model.images)):
        raise UserError(f"--holdout: the build does not score {target.name} on images, so no device can either.")
    feed, _, score = scoring_steps(Step(""))
    steps = list(scoring.steps) if scoring else []
    predicting = steps[steps.index(feed) + 1 : steps.index(score)] if feed in steps else []

    def files_of(module: str) -> list[str]:
        return list(record_code([module], [section], [task.type])["files"])

    export = ExportJob(
        with_float=with_float,
        with_holdout=with_holdout,
        judging=_of_target(judging, target.name),
        verdict=verdict,
        forced=forced,
        title=target.title,
        details=target.details(),
        caveat=target.caveat if scoring else "This target is not scored on the holdout. It is checked on noise.",
        caveat_when=dict(target.caveat_when),
        toolchain=predicting[-1].toolchain if predicting else None,
        code=files_of("stages.export.device.cli"),
        predictor_code=files_of(f"stages.targets.{section}.predictor"),
        task_code=files_of(f"stages.tasks.{task.type}.results"),
    )
    built = [path for stage in target.stages for path in stage.outputs if path.startswith(f"build/{section}/")]
    return Work(
        replace(EXPORT, inputs=[*EXPORT.inputs, *built]),
        [
            *([Step("stages.export.known"), *predicting] if predicting else []),
            Step("stages.export"),
            *([Step("stages.export.holdout")] if with_holdout else []),
        ],
        {**(scoring.settings if scoring else {}), "export": export.to_json()},
        preprocess=True,
        task=target.scored_task(),
    )


def _of_target(judging: Mapping[str, Any], name: str) -> dict[str, Any]:
    """So that another target's gates do not rerun this export."""
    target = judging["targets"][name]
    model = judging["models"][target["model"]]
    return {
        "models": {target["model"]: model | {"metrics": {key: model["metrics"][key] for key in target["metrics"]}}},
        "targets": {name: target},
        "gates": {key: gates for key, gates in judging["gates"].items() if key == name},
    }
