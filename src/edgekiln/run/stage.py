"""Runs one stage from its job file."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from edgekiln.run.job import Job
from edgekiln.run.memo import Memo, memo_fields
from edgekiln.run.scratch import publish, stage_scratch
from edgekiln.run.step import run_step
from edgekiln.run.written import note_outputs


def run_job(project: Path, job: Job) -> None:
    if licensed := [step.toolchain for step in job.steps if step.toolchain.sdk is not None]:
        from edgekiln.toolchain import sdk

        for toolchain in licensed:
            sdk.check(toolchain)
    with stage_scratch(project, job.label, _record_for_steps(project, job) | memo_fields(project, job)) as scratch:
        for index, step in enumerate(job.steps):
            with nullcontext() if index else Memo(project, job).around_first_step(scratch):
                run_step(job.label, step.module, step.toolchain, scratch)
        if not job.steps:
            _write_placeholders(scratch, job.outputs)
        note_outputs(project, job.outputs, scratch / "out")
        publish(project, job.label, scratch, job.outputs)


def _record_for_steps(project: Path, job: Job) -> dict[str, Any]:
    """A container sees neither dvc.lock nor .dvcignore, so a stage that needs either is told what it says."""
    if job.needs.review:
        from edgekiln.review.gather import circumstances

        return job.record | circumstances(project, project)
    if not job.needs.data or not (project / "data").is_dir():
        return job.record
    from edgekiln.ignore import ignored_paths

    return job.record | {"ignored": ignored_paths(project, project / "data")}


def _write_placeholders(scratch: Path, outputs: list[str]) -> None:
    """DVC expects outputs even from a stage that has nothing to do."""
    for path in outputs:
        (scratch / "out" / path).mkdir(parents=True)
        (scratch / "out" / path / "none").touch()
