"""edgekiln run STAGE [NAME]"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from edgekiln.errors import UserError
from edgekiln.ignore import ignored_paths
from edgekiln.packed import runnable_code
from edgekiln.project.guard import guard, guarded, put_back_outputs
from edgekiln.project.root import find_project
from edgekiln.review.gather import circumstances, review_after_build
from edgekiln.review.tables import print_review
from edgekiln.run.configure import configure
from edgekiln.run.job import CONFIGURE, GUARD, IN_BUILD, Job, find_job, name_from_dvc
from edgekiln.run.process import end_with_dvc
from edgekiln.run.stage import run_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stage", metavar="STAGE", help="a stage of dvc.yaml, such as quantize")
    parser.add_argument("name", metavar="NAME", nargs="?", help="the model or target (default: from DVC_STAGE)")


def run(args: argparse.Namespace) -> int:
    project, address = find_project(), os.environ.get("DVC_STAGE", "")
    if address:
        end_with_dvc()
    try:
        runnable_code(project)
    except UserError:
        if address:
            put_back_outputs(project, address.rpartition("dvc.yaml:")[2])
        raise
    stage, name = args.stage, args.name
    if name is None:
        stage, at, typed = stage.partition("@")
        name = typed if at else name_from_dvc(stage, address)
    if stage not in (CONFIGURE, GUARD):
        _run_job(project, find_job(project, stage, name))
    elif name is not None:
        raise UserError(f"the stage {stage} takes no name.")
    else:
        (guard if stage == GUARD else configure)(project)
    return 0


def _run_job(project: Path, job: Job) -> None:
    in_build = IN_BUILD in os.environ
    with nullcontext() if in_build else guarded(project, job):
        run_job(project, job, _unseen(project, job))
    if job.needs.review and "@" not in job.label and not in_build:
        print_review(review_after_build(project))


def _unseen(project: Path, job: Job) -> dict[str, Any]:
    """A container sees neither dvc.lock nor .dvcignore, so a stage that needs either is told what it says."""
    if job.needs.review:
        return circumstances(project, project)
    if job.needs.data and (project / "data").is_dir():
        return {"ignored": ignored_paths(project, project / "data")}
    return {}
