"""`configure`, which resolves params.yaml into job files. It is the one stage that runs on the host's own Python."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.errors import AlreadyReported, UserError
from edgekiln.run.claims import claim_outputs
from edgekiln.run.job import CONFIG, CONFIGURE, Job, job_files, read_job
from edgekiln.run.scratch import publish, stage_scratch, temporary_scratch
from edgekiln.run.step import run_on_host
from edgekiln.run.written import note_outputs
from edgekiln.toolchain.spec import Toolchain, folder_hash, toolchain_names

MODULE = "stages.config"


@dataclass(frozen=True)
class Config:
    """`jobs` is keyed by DVC's name for the stage. `warnings` is what `configure` printed."""

    jobs: dict[str, Job]
    warnings: str

    @property
    def models(self) -> list[str]:
        return list(self.jobs["report"].record["settings"]["models"])

    @property
    def targets(self) -> dict[str, dict[str, Any]]:
        """Name -> its `section`, `model`, `title`, `reproducible` and `caveat`."""
        return dict(self.jobs["report"].record["settings"]["targets"])

    def declared(self, model: str) -> dict[str, Any]:
        """Its `keys`, and the `metrics` of all its targets."""
        return dict(self.jobs["report"].record["settings"]["models"][model])

    def metrics_of(self, target: str) -> dict[str, Any]:
        """Each one's declaration, by name."""
        entry = self.targets[target]
        return {name: self.declared(entry["model"])["metrics"][name] for name in entry["metrics"]}

    def toolchains(self) -> list[Toolchain]:
        """The toolchains that at least one stage runs in."""
        used = {
            (step.toolchain.name, step.toolchain.tag): step.toolchain
            for job in self.jobs.values()
            for step in job.steps
        }
        return [used[key] for key in sorted(used)]


def configure(project: Path) -> None:
    with stage_scratch(project, CONFIGURE, _configure_job(project)) as scratch:
        run_on_host(CONFIGURE, MODULE, project, scratch)
        out = scratch / "out"
        outputs = [path for file in job_files(out).values() for path in json.loads(file.read_bytes())["outputs"]]
        claim_outputs(project, outputs)
        note_outputs(project, [CONFIG, *outputs], out)
        # Other stages' outputs share these files' folders, so each is moved by itself.
        others = [path for path in out.rglob("*") if path.is_file() and not path.is_relative_to(out / CONFIG)]
        publish(project, CONFIGURE, scratch, [CONFIG, *(path.relative_to(out).as_posix() for path in others)])
    (project / "metrics").mkdir(exist_ok=True)


@contextmanager
def resolved(project: Path, output: int | None = None, **asked: Any) -> Iterator[Path]:
    """A folder with the job files for params.yaml as it is now. The project is not touched."""
    with temporary_scratch(_configure_job(project, **asked)) as scratch:
        run_on_host(CONFIGURE, MODULE, project, scratch, output)
        yield scratch / "out"


def read_config(project: Path, *, keep: bool = False, **asked: Any) -> Config:
    """`asked` holds further settings for `configure`. With `keep`, a new copy of a project gets the job files."""
    with tempfile.NamedTemporaryFile() as log:

        def said() -> str:
            return Path(log.name).read_text(errors="replace").rstrip()

        try:
            with resolved(project, log.fileno(), **asked) as root:
                if keep:
                    shutil.copytree(root / CONFIG, project / CONFIG)
                return Config(
                    {label: read_job(project, file, label) for label, file in job_files(root).items()}, said()
                )
        except AlreadyReported:
            raise UserError(said().partition("error: ")[2] or said()) from None
        except UserError as error:
            raise UserError(f"{error}\n{said()}".rstrip()) from None


def _configure_job(project: Path, **asked: Any) -> dict[str, Any]:
    hashes = {name: folder_hash(project, name) for name in toolchain_names(project)}
    return {"stage": CONFIGURE, "settings": {"toolchains": hashes, **asked}}
