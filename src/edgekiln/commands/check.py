"""edgekiln check [NAME...] [--against REV] [--md | --json] [--strict]"""

import argparse
import json

from edgekiln.project.root import find_project
from edgekiln.review import tables
from edgekiln.review.gather import full_review, only
from edgekiln.review.markdown import markdown

STRICT_FAULTS = ("collapsed", "stale", "unbuilt", "unscored", "device_stale", "device_differs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="the targets to check (default: all)")
    parser.add_argument("--against", metavar="REV", help="also compare with the metrics committed at a git revision")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--md", action="store_true", help="write Markdown, for a pull request's comment")
    style.add_argument("--json", action="store_true", help="write JSON")
    strict = "also fail on an artifact that has collapsed, is out of date, unbuilt or unscored, or differs on a device"
    parser.add_argument("--strict", action="store_true", help=strict)


def run(args: argparse.Namespace) -> int:
    review = full_review(find_project(), args.against)
    review = only(review, args.names or review["metrics"])
    if args.json:
        print(json.dumps(review, indent=2))
    elif args.md:
        print(markdown(review))
    else:
        tables.print_gates(review)
        tables.print_results(review)
        tables.print_notices(review)
        print(tables.headline(review))
    failed = any(verdict["passed"] is False for verdict in review["verdicts"])
    return int(failed or (args.strict and any(notice["kind"] in STRICT_FAULTS for notice in review["notices"])))
