"""edgekiln run STAGE [NAME]"""

import argparse
import os

from edgekiln.errors import UserError
from edgekiln.project.root import find_project
from edgekiln.run.job import CONFIGURE, IN_BUILD, find_job, name_from_dvc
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
    if stage != CONFIGURE:
        job = find_job(project, stage, name)
        run_job(project, job)
        if job.needs.review and IN_BUILD not in os.environ:
            from edgekiln.review import gather, tables

            tables.print_after_build(gather.review_after_build(project))
    elif name is None:
        from edgekiln.run.configure import configure

        configure(project)
    else:
        raise UserError(f"the stage {stage} takes no name.")
    return 0
