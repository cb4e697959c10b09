"""Judges the metrics with the project's own code, and adds what only the host can know."""

import json
import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln import released
from edgekiln.errors import UserError, did_you_mean
from edgekiln.packed import code_root
from edgekiln.review.base import Revision, compare
from edgekiln.review.staleness import stale_targets
from edgekiln.run.configure import configure_job, resolve_params
from edgekiln.run.job import CONFIG
from edgekiln.run.scratch import temporary_scratch
from edgekiln.run.step import check_status, host_variables

if TYPE_CHECKING:
    from edgekiln.dvc_adapter import Repository

FORMAT = 1
Review = dict[str, Any]


def full_review(project: Path, against: str | None = None) -> Review:
    """By params.yaml and the files as they are now. It changes nothing."""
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

        bases = _bases(revision, jobs) if revision else {}
        review = _with_stale(_judge(project, jobs, bases, against), stale_targets(project, jobs, workspace_hash))
    return review | ({"against": against, "base": bases} if revision else {})


def review_after_build(project: Path) -> Review:
    """By the job files that the build has just used. DVC has just hashed the sources, so that is not done again."""
    return _with_stale(_judge(project, project, {}, None), stale_targets(project, project))


def only(review: Review, names: Iterable[str]) -> Review:
    kept = list(dict.fromkeys(names))
    for name in kept:
        if name not in review["metrics"]:
            raise UserError(f"params.yaml has no target {name!r}. {did_you_mean(name, review['metrics'])}")
    by_name = {
        key: {name: review[key][name] for name in kept} for key in ("metrics", "devices", "base") if key in review
    }
    listed = {key: [each for each in review[key] if each["target"] in kept] for key in ("verdicts", "notices")}
    return review | by_name | listed


def _bases(revision: Revision, jobs: Path) -> dict[str, dict[str, Any]]:
    records = {str(path): json.loads(path.read_bytes()) for path in (jobs / CONFIG).rglob("*.json")}
    records["report"] = records.pop(str(jobs / CONFIG / "report.json"))
    if records["report"]["protocol"] == released.PROTOCOL:
        raise UserError("--against needs a newer pipeline than this project has. Run `edgekiln upgrade`.")
    return compare(revision, records)


def _judge(project: Path, jobs: Path, bases: dict[str, dict[str, Any]], against: str | None) -> Review:
    module = released.module_in(code_root(project), "stages.report.gates")
    given = {
        name: {"revision": against, "metrics": base["metrics"], "same_images": base["same_images"]}
        | ({"devices": base["devices"]} if base["devices"] else {})
        for name, base in bases.items()
    }
    done = subprocess.run(
        [sys.executable, "-m", module, str(jobs / CONFIG / "report.json")],
        cwd=project,
        env=host_variables(project),
        input=json.dumps(given).encode(),
        stdout=subprocess.PIPE,
    )
    check_status("check", done.returncode, jobs)
    review: Review = json.loads(done.stdout)
    if review.pop("format") != FORMAT:
        raise UserError("this project's stages are newer than this edgekiln. Install a newer edgekiln.")
    return {"summary": list(released.SUMMARY_METRICS), "devices": {name: {} for name in review["metrics"]}} | review


def _with_stale(review: Review, stale: dict[str, str]) -> Review:
    built = (name for name in stale if review["metrics"][name])
    return review | {
        "notices": review["notices"] + [{"target": name, "kind": "stale", "message": stale[name]} for name in built]
    }
