"""edgekiln measure NAME... --device LABEL [--ssh HOST | --from FILE]"""

import argparse
import re
from pathlib import Path

from edgekiln.commands.options import positive
from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.export import current_review
from edgekiln.measure.link import Device
from edgekiln.measure.measuring import Request, measure, read_result, write_record
from edgekiln.project.root import find_project
from edgekiln.review import tables
from edgekiln.review.gather import Review, full_review, only

RUNNING_OPTIONS = ("ssh_config", "python", "no_install", "threads", "runs", "holdout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help="targets of params.yaml")
    about = "your name for the device, such as pi5. It names the folder of results, and gates use it"
    parser.add_argument("--device", metavar="LABEL", type=_label, required=True, help=about)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--ssh", metavar="HOST", help="the device, as `ssh` takes it (default: this machine)")
    about = "record what `run.py --time` printed elsewhere, and run nothing"
    where.add_argument("--from", metavar="FILE", dest="result", type=Path, help=about)
    parser.add_argument("--threads", metavar="N", type=positive, help="for one prediction (default: 1)")
    parser.add_argument("--runs", metavar="N", type=positive, help="timed runs (default: 100, or fewer if it is slow)")
    parser.add_argument("--holdout", action="store_true", help="also send the holdout images, and score the outputs")
    parser.add_argument("--python", metavar="PATH", help="the device's Python, 3.10 or later (default: python3)")
    parser.add_argument("--no-install", action="store_true", help="use the packages that this Python has already")
    parser.add_argument("--ssh-config", metavar="FILE", type=Path, help="a configuration file for `ssh -F`")


def run(args: argparse.Namespace) -> int:
    project, names = find_project(), list(dict.fromkeys(args.names))
    _check_options(args)
    review = current_review(project, names)
    device = Device(args.device, args.ssh, args.ssh_config, args.python)
    request = Request(args.threads or 1, args.runs, args.holdout, install=not args.no_install)
    for name in names:
        if args.result:
            record = read_result(args.result, name, review["metrics"][name]["artifact_id"])
        else:
            record = measure(project, name, review, device, request)
        record["via"] = "file" if args.result else "local" if args.ssh is None else "ssh"
        say(f"Wrote {write_record(project, args.device, name, record)}.")
    return _show(only(full_review(project), names), args.device)


def _show(review: Review, label: str) -> int:
    devices = {name: {label: by_label[label]} for name, by_label in review["devices"].items()}
    tables.print_devices_and_verdicts(review | {"devices": devices})
    print("`dvc repro` adds these figures to the report.")
    return int(not all(each[label]["metrics"]["check_passed"] for each in devices.values()))


def _label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", text):
        raise argparse.ArgumentTypeError(f"expected letters, digits, '-' and '_', such as pi5, not {text!r}")
    return text


def _check_options(args: argparse.Namespace) -> None:
    if args.result and (idle := [name for name in RUNNING_OPTIONS if getattr(args, name)]):
        raise UserError(f"--from runs nothing, so --{idle[0].replace('_', '-')} would be ignored. Remove one.")
    if args.result and len(args.names) > 1:
        raise UserError("--from takes the result of one target. Name only that one.")
    if args.ssh_config and args.ssh is None:
        raise UserError("--ssh-config needs --ssh HOST.")
    if args.ssh is not None and not re.fullmatch(r"[^\s-]\S*", args.ssh):
        raise UserError(
            f"--ssh takes a host, such as pi@raspberrypi.local or ssh://pi@HOST:PORT, not {args.ssh!r}. "
            "Put other options in ~/.ssh/config, or in a file for --ssh-config."
        )
