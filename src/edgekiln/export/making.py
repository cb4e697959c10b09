"""Makes a target's export in scratch, with the project's own code and toolchains."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.errors import UserError
from edgekiln.project.config import read_config
from edgekiln.review.gather import Review, full_review, only
from edgekiln.run.job import Job, Step
from edgekiln.run.scratch import stage_scratch
from edgekiln.run.step import run_step
from edgekiln.toolchain import sdk

STAGE = "export-folder"


@dataclass(frozen=True)
class Export:
    job: Job
    scratch: Path

    @property
    def folder(self) -> Path:
        return self.scratch / "out" / self.job.outputs[0]

    def run(self, step: Step) -> None:
        run_step(self.job.label, step.module, step.toolchain, self.scratch)


def current_review(project: Path, names: Sequence[str], against: str | None = None) -> Review:
    """An export promises the recorded scores, so those must be of today's artifact, settings and code."""
    review = only(full_review(project, against), names)
    for notice in review["notices"]:
        if notice["kind"] in ("unbuilt", "stale"):
            raise UserError(f"{notice['target']}: {notice['message']}")
    return review


@contextmanager
def made_export(
    project: Path, name: str, review: Review, *, forced: bool, with_float: bool, with_holdout: bool = False
) -> Iterator[Export]:
    """With the holdout, the job's last step scores a device's outputs, and it is left to the caller."""
    request: dict[str, Any] = {"name": name, "with_float": with_float, "with_holdout": with_holdout}
    request |= {"verdict": review["targets"][name], "forced": forced}
    job = read_config(project, {"export": request}).jobs[f"{STAGE}@{name}"]
    if missing := [path for path in job.record["inputs"] if not (project / path).exists()]:
        raise UserError(f"{missing[0]} is missing. Run `dvc pull` to fetch it, or `dvc repro` to build it.")
    for step in job.steps:
        sdk.check(step.toolchain)
    with stage_scratch(project, job.label, job.record) as scratch:
        export = Export(job, scratch)
        for step in job.steps[:-1] if with_holdout else job.steps:
            export.run(step)
        yield export
