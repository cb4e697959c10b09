"""edgekiln export NAME DIR [--with-float] [--against REV] [--force]"""

import argparse
import json
import shlex
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.export import check_destination, current_review, made_export, place
from edgekiln.project.root import find_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a target of params.yaml")
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to write it. Your own files there are kept")
    about = "also include the float model, so that run.py can time it beside the artifact"
    parser.add_argument("--with-float", action="store_true", help=about)
    about = "the git revision that the verdict compares with, as for `check`"
    parser.add_argument("--against", metavar="REV", help=about)
    parser.add_argument("--force", action="store_true", help="export it even if its verdict fails, and record that")


def run(args: argparse.Namespace) -> int:
    project, folder = find_project(), args.folder
    check_destination(project, folder)
    review = current_review(project, [args.name], args.against)
    verdict = review["targets"][args.name]
    if not (verdict["passed"] or args.force):
        reasons = "".join(f"\n  {each['message']}" for each in verdict["reasons"])
        raise UserError(
            f"{args.name} fails its verdict, so it was not exported, and {folder} is as it was:{reasons}\n"
            "Put that right, or add --force to export it anyway, as you must to time it for a device's gate."
        )
    with made_export(project, args.name, review, forced=args.force, with_float=args.with_float) as export:
        place(export.folder, folder)
    for each in verdict["notes"]:
        say(f"warning: {args.name}: {each['message']}")
    for each in verdict["reasons"]:
        say(f"warning: {args.name} was forced, and fails its verdict: {each['message']}")
    print(f"Exported {args.name} to {folder}, where manifest.json describes it.")
    manifest = json.loads((folder / "manifest.json").read_bytes())
    for note in (*manifest["runtime"]["notes"], *manifest["decoding"]["notes"]):
        print(note)
    script, requirements = (shlex.quote(str(folder / name)) for name in ("run.py", "requirements.txt"))
    print(f"To try it:\n  pip install -r {requirements}\n  python {script} --check\n  python {script} IMAGE")
    return 0
