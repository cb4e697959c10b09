"""edgekiln run STAGE [NAME]"""

import argparse
import os
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.project.root import find_project
from edgekiln.run.guard import guard, guarded
from edgekiln.run.job import CONFIGURE, GUARD, IN_BUILD, Job, find_job, name_from_dvc
from edgekiln.run.stage import run_job
from edgekiln.run.watch import end_with_dvc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stage", metavar="STAGE", help="a stage of dvc.yaml, such as quantize")
    parser.add_argument("name", metavar="NAME", nargs="?", help="the model or target (default: from DVC_STAGE)")


def run(args: argparse.Namespace) -> int:
    project = find_project()
    if "DVC_STAGE" in os.environ:
        end_with_dvc()
    stage, name = args.stage, args.name
    if name is None:
        stage, at, typed = stage.partition("@")
        name = typed if at else name_from_dvc(stage, os.environ.get("DVC_STAGE", ""))
    if stage not in (CONFIGURE, GUARD):
        _run_job(project, find_job(project, stage, name))
    elif name is not None:
        raise UserError(f"the stage {stage} takes no name.")
    elif stage == GUARD:
        guard(project)
    else:
        from edgekiln.run.configure import configure

        configure(project)
    return 0


def _run_job(project: Path, job: Job) -> None:
    if IN_BUILD in os.environ:
        return run_job(project, job)
    with guarded(project, job):
        run_job(project, job)
    if job.needs.review and "@" not in job.label:
        from edgekiln.run.results import print_results

        print_results(project)
