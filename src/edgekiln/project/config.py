"""params.yaml as the project's own `configure` resolves it, read without touching the project."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln import released
from edgekiln.errors import AlreadyReported, UserError
from edgekiln.run.configure import configure_job, resolve_params
from edgekiln.run.job import CONFIG, Job, read_job
from edgekiln.run.scratch import temporary_scratch
from edgekiln.toolchain.spec import Toolchain


@dataclass(frozen=True)
class Config:
    """`jobs` is keyed by DVC's name for the stage. `warnings` is what `configure` printed."""

    jobs: dict[str, Job]
    warnings: str

    @property
    def report(self) -> dict[str, Any]:
        return dict(self.jobs["report"].record["settings"])

    @property
    def models(self) -> list[str]:
        return list(self.report["models"])

    @property
    def targets(self) -> dict[str, dict[str, Any]]:
        """Name -> its `section`, `model`, `title`, `reproducible` and `caveat`."""
        targets = self.report["targets"]
        if self.jobs["report"].record["protocol"] == released.PROTOCOL:
            return {name: released.described_target(target) for name, target in targets.items()}
        return dict(targets)

    def toolchains(self) -> list[Toolchain]:
        """The toolchains that at least one stage runs in."""
        used = {
            (step.toolchain.name, step.toolchain.tag): step.toolchain
            for job in self.jobs.values()
            for step in job.steps
        }
        return [used[key] for key in sorted(used)]


def read_config(project: Path, asked: dict[str, Any] | None = None) -> Config:
    """`asked` holds further settings for `configure`."""
    job = configure_job(project)
    job["settings"] |= asked or {}
    with temporary_scratch(job) as scratch, tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            resolve_params(project, scratch, log.fileno())
        except AlreadyReported:
            log.seek(0)
            said = log.read()
            raise UserError(said.partition("error: ")[2].rstrip() or said.rstrip()) from None
        except UserError as error:
            log.seek(0)
            raise UserError(f"{error}\n{log.read()}".rstrip()) from None
        folder = scratch / "out" / CONFIG
        files = {"@".join(file.relative_to(folder).with_suffix("").parts): file for file in folder.rglob("*.json")}
        log.seek(0)
        return Config({label: read_job(project, files[label], label) for label in sorted(files)}, log.read().rstrip())
