"""edgekiln build [-j N] [--ray ADDRESS] [NAME...]"""

import argparse
import json
import re
from concurrent.futures import ThreadPoolExecutor

from edgekiln.commands.options import add_jobs
from edgekiln.errors import UserError
from edgekiln.project.root import find_project
from edgekiln.run.configure import read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="targets, models or stages (default: everything)")
    add_jobs(parser)
    parser.add_argument("--pull", action="store_true", help="take from DVC's remote whatever has been built before")
    parser.add_argument("--push", action="store_true", help="then send the outputs and the run cache to the remote")
    parser.add_argument("--list", action="store_true", help="print the targets' names as JSON, and build nothing")
    parser.add_argument("--ray", metavar="ADDRESS", help="run the stages on the Ray cluster at HOST:PORT, or `auto`")
    parser.add_argument(
        "--ray-label", metavar="KEY=VALUE", type=_label, action="append", help="use only nodes with this label"
    )
    parser.add_argument("--ray-wait", action="store_true", help="if no node can take a stage, wait for an autoscaler")


def run(args: argparse.Namespace) -> int:
    if args.ray is None and (args.ray_label or args.ray_wait):
        raise UserError("--ray-label and --ray-wait need --ray ADDRESS.")
    project = find_project()
    if args.list:
        print(json.dumps(list(read_config(project).targets)))
        return 0
    with ThreadPoolExecutor(1) as pool:
        # Reading params.yaml and importing DVC each take most of a second, so they overlap.
        config = pool.submit(read_config, project)
        from edgekiln.cluster.executor import Cluster
        from edgekiln.parallel.build import build

    on_ray = None if args.ray is None else Cluster(args.ray, dict(args.ray_label or ()), args.ray_wait).executor
    built = build(project, config.result(), args.names, args.jobs, pull=args.pull, push=args.push, elsewhere=on_ray)
    return 0 if built else 1


def _label(text: str) -> tuple[str, str]:
    word = r"[a-zA-Z0-9](?:[\w.-]{0,61}[a-zA-Z0-9])?"
    if not (found := re.fullmatch(rf"((?:{word}/)?{word})=({word})", text, re.ASCII)):
        raise argparse.ArgumentTypeError(f"expected a node's label, such as team=vision, not {text!r}")
    return found[1], found[2]
