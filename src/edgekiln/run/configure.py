"""`configure`, the one stage that runs on the host's own Python."""

from pathlib import Path
from typing import Any

from edgekiln.run.claims import claim_outputs, job_outputs
from edgekiln.run.job import CONFIG, CONFIGURE, PROTOCOL
from edgekiln.run.scratch import publish, stage_scratch
from edgekiln.run.step import run_on_host
from edgekiln.run.written import note_outputs
from edgekiln.toolchain.spec import folder_hash, toolchain_names


def configure(project: Path) -> None:
    with stage_scratch(project, CONFIGURE, configure_job(project)) as scratch:
        resolve_params(project, scratch)
        out = scratch / "out"
        claim_outputs(project, outputs := job_outputs(out))
        note_outputs(project, [CONFIG, *outputs], out)
        # Other stages' outputs share these files' folders, so each is moved by itself.
        others = [path for path in out.rglob("*") if path.is_file() and not path.is_relative_to(out / CONFIG)]
        publish(project, CONFIGURE, scratch, [CONFIG, *(path.relative_to(out).as_posix() for path in others)])
    (project / "metrics").mkdir(exist_ok=True)


def configure_job(project: Path) -> dict[str, Any]:
    hashes = {name: folder_hash(project, name) for name in toolchain_names(project)}
    return {"protocol": PROTOCOL, "stage": CONFIGURE, "settings": {"toolchains": hashes}}


def resolve_params(project: Path, scratch: Path, output: int | None = None) -> None:
    """Writes the job files under scratch/out."""
    run_on_host(CONFIGURE, "stages.config", project, scratch, output)
