"""edgekiln prune"""

import argparse

from edgekiln.commands.options import add_dry_run
from edgekiln.project.root import find_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dry_run(parser)


def run(args: argparse.Namespace) -> int:
    project = find_project()
    from edgekiln.project.prune import prune

    pruned = prune(project, args.dry_run)
    removed = [str(path.relative_to(project)) for path in pruned.removed]
    removed += [f"{label} from dvc.lock" for label in pruned.lock_entries]
    for item in removed:
        print(f"{'Would remove' if args.dry_run else 'Removed'} {item}")
    for path in pruned.kept:
        print(f"{'Would keep' if args.dry_run else 'Kept'} {path.relative_to(project)}: dvc.lock does not record it.")
    if not removed:
        print("Nothing to prune.")
    elif not args.dry_run:
        print("DVC's cache still holds the outputs; `dvc gc --workspace` frees that space.")
    return 0
