"""edgekiln export NAME DIR [--with-float]"""

import argparse
import json
import shlex
from pathlib import Path

from edgekiln.console import say
from edgekiln.export.making import current_review, made_export
from edgekiln.export.placing import check_destination, place
from edgekiln.project.root import find_project

# These concern the machine that built the artifact, or the review.
NOT_FOR_APPS = ("imprecise", "slow", "speed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a target of params.yaml")
    parser.add_argument("folder", metavar="DIR", type=Path, help="where to write it. Your own files there are kept")
    about = "also include the float model, so that run.py can time it beside the artifact"
    parser.add_argument("--with-float", action="store_true", help=about)


def run(args: argparse.Namespace) -> int:
    project, folder = find_project(), args.folder
    check_destination(project, folder)
    review = current_review(project, [args.name])
    with made_export(project, args.name, with_float=args.with_float) as export:
        place(export.folder, folder)
    for notice in review["notices"]:
        if notice["kind"] not in NOT_FOR_APPS:
            say(f"warning: {args.name}: {notice['message']}")
    if failed := dict.fromkeys(verdict["metric"] for verdict in review["verdicts"] if verdict["passed"] is False):
        say(f"warning: {args.name} fails its gates on {', '.join(failed)}. `edgekiln check` has the figures.")
    print(f"Exported {args.name} to {folder}, where manifest.json describes it.")
    for note in json.loads((folder / "manifest.json").read_bytes())["runtime"]["notes"]:
        print(note)
    script, requirements = (shlex.quote(str(folder / name)) for name in ("run.py", "requirements.txt"))
    print(f"To try it:\n  pip install -r {requirements}\n  python {script} --check\n  python {script} IMAGE")
    return 0
