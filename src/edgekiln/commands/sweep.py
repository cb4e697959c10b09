"""edgekiln sweep NAME KEY=A,B... [--prefer METRIC] [--apply]"""

import argparse
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from edgekiln.commands.options import add_cluster, add_jobs, cluster
from edgekiln.console import say
from edgekiln.errors import UserError, did_you_mean
from edgekiln.files import write_whole
from edgekiln.project.params_text import with_values
from edgekiln.project.root import changing, find_project
from edgekiln.review.base import Revision
from edgekiln.review.gather import only, review_of_copy
from edgekiln.review.pairing import paired, results_file
from edgekiln.run.configure import Config, read_config
from edgekiln.sweep.building import Copy, built_copies, needed_jobs
from edgekiln.sweep.choice import Metric, Ranking, Row
from edgekiln.sweep.grid import Combination, combinations
from edgekiln.sweep.showing import as_json, print_result

COSTS = ("latency_ms", "size_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a target of params.yaml")
    about = "a key of the target, or else of its model, with the values to try, as in preprocess.size=256,320"
    parser.add_argument("settings", metavar="KEY=A,B", nargs="+", help=about)
    parser.add_argument("--prefer", metavar="METRIC", help="what the choice is best in (default: the lowest latency)")
    parser.add_argument("--apply", action="store_true", help="write the choice into params.yaml")
    parser.add_argument("--against", metavar="REV", help="the git revision that verdicts compare with, as for `check`")
    parser.add_argument("--json", action="store_true", help="write JSON")
    add_jobs(parser)
    add_cluster(parser)


def run(args: argparse.Namespace) -> int:
    project, name = find_project(), args.name
    config, params = read_config(project), (project / "params.yaml").resolve()
    if name not in config.targets:
        raise UserError(f"params.yaml has no target {name!r}. {did_you_mean(name, config.targets)}")
    grid, declared = combinations(config, name, args.settings), config.metrics_of(name)
    if args.prefer is not None and args.prefer not in declared:
        raise UserError(f"--prefer: {name} has no metric {args.prefer!r}. {did_you_mean(args.prefer, declared)}")
    revision = None if args.against is None else Revision.find(project, args.against)
    for combination in grid if args.apply else ():
        with_values(params.read_bytes(), combination.edits)
    say("\n".join([f"Building {name} in {len(grid)} way(s):", *(f"  #{each.number} {each}" for each in grid)]))
    if of_devices := [key for key in config.jobs["report"].record["settings"]["gates"].get(name, ()) if "." in key]:
        say(f"warning: no device has run these, so the gates on {', '.join(of_devices)} are left out.")
    with built_copies(project, config, name, grid, args.jobs, cluster(args)) as copies:
        ranking = _ranking(project, config, name, copies, args.prefer, revision)
    if args.json:
        print(json.dumps(as_json(ranking), indent=2))
    else:
        print_result(ranking, name)
    if (choice := ranking.choice()) is None:
        return 1
    if choice.is_current:
        say("params.yaml has the choice already.")
    elif args.apply:
        with changing(project):
            write_whole(params, with_values(params.read_bytes(), choice.combination.edits))
        say("params.yaml now has the choice. Run `dvc repro`, which takes it from the cache.")
    else:
        say("The project is as it was. With --apply, the same command writes the choice into params.yaml.")
    _name_siblings(config, name, choice.combination if not choice.is_current else None)
    return 0


def _ranking(
    project: Path, config: Config, name: str, copies: Sequence[Copy], prefer: str | None, revision: Revision | None
) -> Ranking:
    def records(of: Config) -> list[Mapping[str, object]]:
        return [job.record for job in needed_jobs(of, name).values()]

    declared, rows, headlines = config.metrics_of(name), {}, list[str]()
    for copy in copies:
        row = Row(copy.combination, records(copy.config) == records(config))
        target = copy.config.targets[name]
        if copy.is_built:
            review = only(review_of_copy(project, copy.folder, revision), [name])
            metrics, prepared = (
                review["metrics"][name],
                copy.config.jobs[f"prepare@{target['model']}"].record["settings"],
            )
            twin = json.dumps([metrics.get("source_id"), prepared, target["float_twin"]])
            row = Row(row.combination, row.is_current, twin, metrics, review["targets"][name], review["verdicts"])
            declared, headlines = copy.config.metrics_of(name) | declared, [*headlines, *review["headline"].values()]
        rows[row] = results_file(copy.folder, name)
    preferred: Metric = declared[prefer or next(key for key in COSTS if key in declared)]
    if any(row.metrics for row in rows) and not any(preferred["name"] in row.metrics for row in rows):
        raise UserError(f"--prefer: no combination has a figure for {preferred['name']}. Name another metric.")
    if preferred["is_cost"]:
        accuracy, cost = declared[max(headlines, key=headlines.count)] if headlines else None, preferred
    else:
        accuracy, cost = preferred, declared[next(key for key in COSTS if key in declared)]
    pairs = [*itertools.combinations((row for row in rows if accuracy and "results_id" in row.metrics), 2)]
    figures = paired(project, [(rows[one], rows[other], [accuracy["name"]]) for one, other in pairs if accuracy])
    return Ranking([*rows], preferred, accuracy, cost, dict(zip(map(frozenset, pairs), figures, strict=True)))


def _name_siblings(config: Config, name: str, choice: Combination | None) -> None:
    models = {key[1] for key in (choice.edits if choice else ()) if key[0] == "models"}
    if others := [other for other, target in config.targets.items() if other != name and target["model"] in models]:
        say(f"warning: the choice changes the model, and so also {', '.join(others)}, which the sweep did not build.")
