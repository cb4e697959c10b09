"""Has the project's own code give the verdicts, and tells it what only the host can know."""

import json
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.errors import UserError, did_you_mean
from edgekiln.packed import code_root
from edgekiln.review.base import NoBase, Revision, compare
from edgekiln.review.staleness import WorkspaceHash, job_files, stale_targets
from edgekiln.run.configure import configure_job, resolve_params
from edgekiln.run.job import CONFIG
from edgekiln.run.scratch import temporary_scratch
from edgekiln.run.step import check_status, host_variables

if TYPE_CHECKING:
    from edgekiln.dvc_adapter import Repository

FORMAT = 2
Review = dict[str, Any]


def full_review(project: Path, against: str | None = None) -> Review:
    """By params.yaml and the files as they are now. It changes nothing."""
    require_verdict(project)
    revision = None if against is None else Revision.find(project, against)
    with temporary_scratch(configure_job(project)) as scratch, ExitStack() as stack:
        resolve_params(project, scratch)
        jobs = scratch / "out"

        @cache
        def repository() -> "Repository":
            from edgekiln.dvc_adapter import Repository

            return stack.enter_context(Repository.opened(project))

        @cache
        def workspace_hash(path: str) -> str | None:
            return repository().hash_of(project / path) if (project / path).exists() else None

        return _judge(project, jobs, circumstances(project, jobs, revision, workspace_hash)) | {"against": against}


def review_after_build(project: Path) -> Review:
    """By the job files that the build has just used. DVC has just hashed the sources, so that is not done again."""
    require_verdict(project)
    return _judge(project, project, circumstances(project, project)) | {"against": None}


def circumstances(
    project: Path, jobs: Path, revision: Revision | None = None, workspace_hash: WorkspaceHash = lambda path: None
) -> dict[str, Any]:
    """What a verdict needs beside the metrics: why scores are `stale`, and the `bases`. Both are by target."""
    records = {label: json.loads(content) for label, content in job_files(jobs).items()}
    try:
        revision = revision or Revision.usual(project)
        bases = compare(revision, records) if revision else {}
    except NoBase as reason:
        bases = {name: {"unreachable": str(reason)} for name in records["report"]["settings"]["targets"]}
    return {"stale": stale_targets(project, jobs, workspace_hash), "bases": bases}


def require_verdict(project: Path) -> None:
    if not (code_root(project) / "stages/verdict").is_dir():
        raise UserError(
            "this project's pipeline is from edgekiln 0.2 or earlier, so nothing vouches for its artifacts: it gives "
            "no verdict, and the default INT8 recipe of 0.2 can save a corrupt model. Run `edgekiln upgrade`, then "
            "`dvc repro`."
        )


def only(review: Review, names: Iterable[str]) -> Review:
    kept = list(dict.fromkeys(names))
    for name in kept:
        if name not in review["metrics"]:
            raise UserError(f"params.yaml has no target {name!r}. {did_you_mean(name, review['metrics'])}")
    by_name = {
        key: {name: review[key][name] for name in kept if name in review[key]}
        for key in ("targets", "metrics", "devices", "base")
    }
    listed = {key: [each for each in review[key] if each["target"] in kept] for key in ("verdicts", "notices")}
    return review | by_name | listed


def _judge(project: Path, jobs: Path, given: dict[str, Any]) -> Review:
    done = subprocess.run(
        [sys.executable, "-m", "stages.verdict", str(jobs / CONFIG / "report.json")],
        cwd=project,
        env=host_variables(project),
        input=json.dumps(given).encode(),
        stdout=subprocess.PIPE,
    )
    check_status("check", done.returncode, jobs)
    review: Review = json.loads(done.stdout)
    if review.pop("format") != FORMAT:
        raise UserError("this project's stages are newer than this edgekiln. Install a newer edgekiln.")
    return review | {"base": {name: base for name, base in given["bases"].items() if "unreachable" not in base}}
