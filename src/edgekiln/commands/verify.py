"""edgekiln verify [NAME...]"""

import argparse

from edgekiln.commands.options import add_jobs
from edgekiln.project.root import find_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="targets (default: all that promise the same bytes)")
    add_jobs(parser)
    parser.add_argument("--keep", action="store_true", help="keep the rebuild, and say where it is")


def run(args: argparse.Namespace) -> int:
    project = find_project()
    from edgekiln.project.verify import verify

    status = 0
    for verdict in verify(project, args.names, args.jobs, args.keep):
        print(f"{verdict.name}: {'DIFFERENT' if verdict.differences else 'identical'}")
        if verdict.differences:
            status = 1
            _print(verdict.differences, "  ")
        if verdict.origin:
            print("  An earlier stage differs already:")
            _print(verdict.origin, "    ")
    if status:
        print("If `dvc status` shows changes, the project's artifacts may only be out of date.")
    return status


def _print(differences: dict[str, list[str]], indent: str) -> None:
    for file, places in differences.items():
        print(f"{indent}{file}", *places, sep=f"\n{indent}  ")
