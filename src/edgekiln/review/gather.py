"""Has the project's own code give the verdicts, and tells it what only the host can know."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.errors import UserError, did_you_mean
from edgekiln.review.base import NoBase, Revision, compare
from edgekiln.review.staleness import WorkspaceHash, stale_targets
from edgekiln.run.configure import resolved
from edgekiln.run.job import CONFIG, job_files
from edgekiln.run.step import ask_pipeline

if TYPE_CHECKING:
    from edgekiln.dvc_adapter import Repository

Review = dict[str, Any]


def full_review(project: Path, against: str | None = None) -> Review:
    """By params.yaml and the files as they are now. It changes nothing."""
    revision = None if against is None else Revision.find(project, against)
    with resolved(project) as jobs, ExitStack() as stack:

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
    return _judge(project, project, circumstances(project, project)) | {"against": None}


def circumstances(
    project: Path, jobs: Path, revision: Revision | None = None, workspace_hash: WorkspaceHash = lambda path: None
) -> dict[str, Any]:
    """What a verdict needs beside the metrics: why scores are `stale`, and the `bases`. Both are by target."""
    return {"stale": stale_targets(project, jobs, workspace_hash), "bases": _bases(project, project, jobs, revision)}


def review_of_copy(project: Path, copy: Path, revision: Revision | None) -> Review:
    """Of what a sweep has just built in a copy of the project."""
    return _judge(copy, copy, {"stale": {}, "bases": _bases(project, copy, copy, revision)})


def _bases(project: Path, built: Path, jobs: Path, revision: Revision | None) -> dict[str, dict[str, Any]]:
    records = {label: json.loads(file.read_bytes()) for label, file in job_files(jobs).items()}
    try:
        revision = revision or Revision.usual(project)
        return compare(revision, records, built) if revision else {}
    except NoBase as reason:
        return {name: {"unreachable": str(reason)} for name in records["report"]["settings"]["targets"]}


def only(review: Review, names: Iterable[str]) -> Review:
    kept = list(dict.fromkeys(names))
    for name in kept:
        if name not in review["metrics"]:
            raise UserError(f"params.yaml has no target {name!r}. {did_you_mean(name, review['metrics'])}")
    by_name = {
        key: {name: review[key][name] for name in kept if name in review[key]}
        for key in ("targets", "metrics", "devices", "base", "headline")
    }
    listed = {key: [each for each in review[key] if each["target"] in kept] for key in ("verdicts", "notices")}
    return review | by_name | listed


def _judge(project: Path, jobs: Path, given: dict[str, Any]) -> Review:
    answer = ask_pipeline(project, "stages.verdict", str(jobs / CONFIG / "report.json"), text=json.dumps(given))
    review: Review = json.loads(answer)
    return review | {"base": {name: base for name, base in given["bases"].items() if "unreachable" not in base}}
