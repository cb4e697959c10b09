"""edgekiln build [-j N] [--ray ADDRESS] [NAME...]"""

import argparse
import importlib
import json
from concurrent.futures import ThreadPoolExecutor

from edgekiln.commands.options import add_cluster, add_jobs, cluster
from edgekiln.project.root import find_project
from edgekiln.run.configure import read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="targets, models or stages (default: everything)")
    add_jobs(parser)
    parser.add_argument("--pull", action="store_true", help="take from DVC's remote whatever has been built before")
    parser.add_argument("--push", action="store_true", help="then send the outputs and the run cache to the remote")
    parser.add_argument("--list", action="store_true", help="print the targets' names as JSON, and build nothing")
    add_cluster(parser)


def run(args: argparse.Namespace) -> int:
    project = find_project()
    if args.list:
        print(json.dumps(list(read_config(project).targets)))
        return 0
    # Both threads below need it, and two threads that import one package at once can deadlock.
    importlib.import_module("pathspec")
    with ThreadPoolExecutor(1) as pool:
        # Reading params.yaml and importing DVC each take most of a second, so they overlap.
        config = pool.submit(read_config, project)
        from edgekiln.parallel.build import build

    built = build(
        project, config.result(), args.names, args.jobs, pull=args.pull, push=args.push, elsewhere=cluster(args)
    )
    return 0 if built else 1
