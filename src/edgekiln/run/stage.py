"""Runs one stage from its job file."""

import os
from pathlib import Path
from typing import Any

from edgekiln.run.job import EARLY, HELD_JOB_FILE, JOB_FILE, Job
from edgekiln.run.memo import Memo
from edgekiln.run.process import wait_for_turn
from edgekiln.run.scratch import publish, stage_scratch
from edgekiln.run.step import is_ready, run_step
from edgekiln.run.written import note_outputs


def run_job(project: Path, job: Job, told: dict[str, Any]) -> None:
    """`told` is what the steps cannot find out themselves."""
    is_early = bool(os.environ.pop(EARLY, None))
    if is_early and not _can_load_early(project, job):
        wait_for_turn()
        is_early = False
    if licensed := [step.toolchain for step in job.steps if step.toolchain.sdk is not None]:
        from edgekiln.toolchain import sdk

        for toolchain in licensed:
            sdk.check(toolchain)
    memo = Memo(project, job)
    with stage_scratch(project, job.label, job.record | told | memo.fields()) as scratch:
        if job.steps:
            _run_first_step(job, scratch, memo, is_early)
        else:
            _write_placeholders(scratch, job.outputs)
        for step in job.steps[1:]:
            run_step(job.label, step.module, step.toolchain, scratch)
        note_outputs(project, job.outputs, scratch / "out")
        publish(project, job.label, scratch, job.outputs)


def _can_load_early(project: Path, job: Job) -> bool:
    """Not if that would build a toolchain, or mount the project before it has a folder."""
    has_folders = all((project / Path(path).parts[0]).is_dir() for path in job.record["inputs"])
    return has_folders and bool(job.steps) and is_ready(job.steps[0].toolchain)


def _run_first_step(job: Job, scratch: Path, memo: Memo, is_early: bool) -> None:
    """If it has to wait, for its turn or for a memo, it imports its libraries meanwhile."""
    step = job.steps[0]
    if not (is_early or memo.is_wanted):
        return run_step(job.label, step.module, step.toolchain, scratch)
    held = (scratch / JOB_FILE).rename(scratch / HELD_JOB_FILE)
    with memo.around_first_step(scratch) as wait_for_memo:

        def release() -> None:
            if is_early:
                wait_for_turn()
            wait_for_memo()
            held.rename(scratch / JOB_FILE)

        run_step(job.label, step.module, step.toolchain, scratch, once_started=release)


def _write_placeholders(scratch: Path, outputs: list[str]) -> None:
    """DVC expects outputs even from a stage that has nothing to do."""
    for path in outputs:
        (scratch / "out" / path).mkdir(parents=True)
        (scratch / "out" / path / "none").touch()
