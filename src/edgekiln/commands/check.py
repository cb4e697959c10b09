"""edgekiln check [NAME...] [--md | --json] [--strict]"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from edgekiln import released
from edgekiln.console import print_table
from edgekiln.errors import UserError, did_you_mean
from edgekiln.packed import code_root
from edgekiln.project.root import find_project
from edgekiln.project.staleness import stale_targets
from edgekiln.run.configure import configure_job, resolve_params
from edgekiln.run.job import CONFIG
from edgekiln.run.scratch import temporary_scratch
from edgekiln.run.step import check_status, host_variables

FORMAT = 1
VERDICT_HEADER = ("target", "metric", "value", "float", "gate", "verdict", "")

Review = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="the targets to check (default: all)")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--md", action="store_true", help="write Markdown, for a pull request's comment")
    style.add_argument("--json", action="store_true", help="write JSON")
    parser.add_argument(
        "--strict", action="store_true", help="also fail if an artifact has collapsed, is out of date or is not built"
    )


def run(args: argparse.Namespace) -> int:
    review = _only(_review(find_project()), args.names)
    if args.json:
        print(json.dumps(review, indent=2))
    elif args.md:
        print(_markdown(review))
    else:
        _print(review)
    unfit = any(notice["kind"] in ("collapsed", "stale", "unbuilt") for notice in review["notices"])
    return int(not all(verdict["passed"] for verdict in review["verdicts"]) or (args.strict and unfit))


def _review(project: Path) -> Review:
    """Judges the metrics by params.yaml as it is now, with the project's own code, and changes nothing."""
    with temporary_scratch(configure_job(project)) as scratch:
        resolve_params(project, scratch)
        module = released.module_in(code_root(project), "stages.report.gates")
        done = subprocess.run(
            [sys.executable, "-m", module, str(scratch / "out" / CONFIG / "report.json")],
            cwd=project,
            env=host_variables(project),
            stdout=subprocess.PIPE,
        )
        check_status("check", done.returncode, scratch)
        review: Review = json.loads(done.stdout)
        if review["format"] != FORMAT:
            raise UserError("this project's stages are newer than this edgekiln. Install a newer edgekiln.")
        for name, change in stale_targets(project, scratch / "out").items():
            if review["metrics"][name]:
                message = f"{change} changed since it was scored. Run `dvc repro`."
                review["notices"].append({"target": name, "kind": "stale", "message": message})
    return review


def _only(review: Review, names: list[str]) -> Review:
    for name in names:
        if name not in review["metrics"]:
            raise UserError(f"params.yaml has no target {name!r}. {did_you_mean(name, review['metrics'])}")
    kept = names or list(review["metrics"])
    return {
        "summary": review.get("summary", released.SUMMARY_METRICS),
        "metrics": {name: review["metrics"][name] for name in kept},
        **{key: [each for each in review[key] if each["target"] in kept] for key in ("verdicts", "notices")},
    }


def _print(review: Review) -> None:
    if review["verdicts"]:
        print_table([VERDICT_HEADER, *map(_verdict_row, review["verdicts"])])
        print()
    for notice in review["notices"]:
        print(f"warning: {notice['target']}: {notice['message']}")
    print(_headline(review))


def _markdown(review: Review) -> str:
    parts = [f"### edgekiln: {_headline(review)}"]
    if review["verdicts"]:
        rows = [_verdict_row(verdict) for verdict in review["verdicts"]]
        parts.append(
            _table([VERDICT_HEADER, *((*r[:5], "✅ pass" if r[5] == "pass" else "❌ FAIL", r[6]) for r in rows)])
        )
    if review["notices"]:
        parts.append("\n".join(f"- ⚠️ **{_text(n['target'])}**: {_text(n['message'])}" for n in review["notices"]))
    if columns := [key for key in review["summary"] if any(key in found for found in review["metrics"].values())]:
        rows = [(name, *(_beside_float(found, key) for key in columns)) for name, found in review["metrics"].items()]
        parts.append(_table([("target", *columns), *rows]))
    return "\n\n".join(parts)


def _headline(review: Review) -> str:
    total, failed = len(review["verdicts"]), sum(not verdict["passed"] for verdict in review["verdicts"])
    if not total:
        return "No gates are set. Add some under `gates` in params.yaml."
    return f"{failed} of {total} gates failed." if failed else f"{total} of {total} gates passed."


def _verdict_row(verdict: dict[str, Any]) -> tuple[str, ...]:
    gate = f"{verdict['bound']} {_number(verdict['limit'])}"
    values = _number(verdict["value"]), _number(verdict["baseline"])
    return verdict["target"], verdict["metric"], *values, gate, "pass" if verdict["passed"] else "FAIL", verdict["note"]


def _beside_float(metrics: dict[str, Any], key: str) -> str:
    reference = metrics.get(f"float_{key}")
    return _number(metrics.get(key)) + ("" if reference is None else f" (float {_number(reference)})")


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.12g}"


def _table(rows: list[tuple[str, ...]]) -> str:
    header, *body = (f"| {' | '.join(map(_text, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def _text(text: str) -> str:
    """A model's own names can reach a message. They must not become markup, or mention anyone."""
    return re.sub(r"([\\|*\[\]<>&])", r"\\\1", " ".join(text.split())).replace("@", "@\N{WORD JOINER}")
