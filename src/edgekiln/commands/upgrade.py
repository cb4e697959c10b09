"""edgekiln upgrade"""

import argparse
from pathlib import Path

from edgekiln.commands.options import add_dry_run
from edgekiln.console import print_table, say
from edgekiln.errors import UserError
from edgekiln.packed import ARCHIVE, is_packed
from edgekiln.project.root import changing, find_project
from edgekiln.project.settings import set_safe_defaults
from edgekiln.project.upgrade import Upgrade


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dry_run(parser)
    parser.add_argument(
        "--conflicts",
        choices=["mine", "new", "mark"],
        help="where you and the upgrade changed the same lines: take one side, or write git's markers (default: stop)",
    )
    parser.add_argument("--pack", action="store_true", help=f"replace an unedited stages/ with one file, {ARCHIVE}")


def run(args: argparse.Namespace) -> int:
    project = find_project()
    with changing(project):
        return _upgrade(project, args)


def _upgrade(project: Path, args: argparse.Namespace) -> int:
    upgrade = Upgrade.plan(project, args.conflicts, args.pack)
    conflicts = upgrade.merge.conflicts
    for path, hunks in conflicts.items():
        print(f"Conflict in {path}:\n{hunks}\n")
    if conflicts and args.conflicts is None:
        raise UserError(
            f"your edits conflict with the upgrade in {', '.join(conflicts)}, so nothing was changed. "
            "Run it again with `--conflicts mark` to settle them by hand, or with `mine` or `new`."
        )
    set_safe_defaults(project, args.dry_run)
    _describe(upgrade, is_packing=upgrade.packed and not is_packed(project))
    if args.dry_run:
        print("This was a dry run: nothing was changed.")
        return 0
    upgrade.apply()
    if conflicts:
        raise UserError(
            f"settle the markers and other conflicts in {', '.join(conflicts)}. "
            "`dvc status` then says which stages rerun."
        )
    return 0


def _describe(upgrade: Upgrade, is_packing: bool) -> None:
    print_table(upgrade.merge.notes.items())
    counts = ", ".join(f"{len(paths)} {change}" for change, paths in upgrade.changes.items() if paths)
    print(f"The pipeline's files: {counts}." if counts else "The pipeline is up to date.")
    for path in upgrade.workflow:
        print(f"{path} is brought up to date, and keeps your edits.")
    if is_packing:
        print(f"{ARCHIVE} replaces stages/. `edgekiln eject` unpacks it again.")
    elif upgrade.can_pack and not upgrade.packed:
        print("You have not edited stages/. `edgekiln upgrade --pack` replaces it with one file, and rebuilds nothing.")
    for file, names in upgrade.broken_functions().items() if counts else ():
        say(f"warning: edit {file}, which imports what the new pipeline does not have: {', '.join(names)}.")
    if (counts or is_packing) and not upgrade.merge.conflicts:
        _print_reruns(upgrade)


def _print_reruns(upgrade: Upgrade) -> None:
    try:
        reruns = upgrade.reruns()
    except UserError as error:
        say(f"warning: after the upgrade, fix this before you run `dvc repro`:\n{error}")
        return
    if reruns:
        print(f"\nThese stages will rerun, and so will any that reads an output that changes:\n  {' '.join(reruns)}")
    else:
        print("\nNo stage will rerun.")
