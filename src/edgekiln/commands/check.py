"""edgekiln check [NAME...] [--against REV] [--md | --json] [--strict]"""

import argparse
import json

from edgekiln.project.root import find_project
from edgekiln.review import tables
from edgekiln.review.gather import Review, full_review, only
from edgekiln.review.tables import markdown

STRICT_FAULTS = ("unbuilt", "device_stale", "device_differs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="the targets to check (default: all)")
    base = "the git revision to compare with (default: the merge base with the default branch)"
    parser.add_argument("--against", metavar="REV", help=base)
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--md", action="store_true", help="write Markdown, for a pull request's comment")
    style.add_argument("--json", action="store_true", help="write JSON")
    strict = "also fail on a target that is not built, and on a device's stale or failed record that no gate reads"
    parser.add_argument("--strict", action="store_true", help=strict)


def run(args: argparse.Namespace) -> int:
    review = full_review(find_project(), args.against)
    review = only(review, args.names or review["metrics"])
    review = _strictly(review) if args.strict else review
    if args.json:
        print(json.dumps(review, indent=2))
    elif args.md:
        print(markdown(review))
    else:
        tables.print_review(review, with_gates=True)
    return int(not all(each["passed"] for each in review["targets"].values()))


def _strictly(review: Review) -> Review:
    targets = {}
    for name, verdict in review["targets"].items():
        reasons = verdict["reasons"] + [each for each in verdict["notes"] if each["kind"] in STRICT_FAULTS]
        notes = [each for each in verdict["notes"] if each not in reasons]
        targets[name] = verdict | {"passed": not reasons, "reasons": reasons, "notes": notes}
    notices = [each | {"fails": each["fails"] or each["kind"] in STRICT_FAULTS} for each in review["notices"]]
    return review | {"targets": targets, "notices": notices}
