"""`python -m stages.verdict REPORT_JOB` prints every target's verdict as JSON, by this project's own rules.

Standard input holds what only the host knows: a JSON object with `stale` and `bases`, each by target.
"""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import headline, in_order
from stages.lib.step.files import read_json
from stages.lib.step.job import EXIT_USER_ERROR
from stages.verdict.base import Base
from stages.verdict.settings import VerdictSettings
from stages.verdict.verdict import verdict


def review(settings: VerdictSettings, stale: Mapping[str, str], bases: Mapping[str, Base]) -> dict[str, Any]:
    verdicts = {name: verdict(settings, name, stale.get(name), bases.get(name)) for name in settings.targets}
    declared = [metric for model in settings.models.values() for metric in model.metrics.values()]
    return {
        "targets": {name: each.summary() for name, each in verdicts.items()},
        "metrics": {name: each.metrics for name, each in verdicts.items()},
        "devices": {
            name: {label: asdict(device) for label, device in each.devices.items()} for name, each in verdicts.items()
        },
        "headline": {
            name: main.name
            for name, each in verdicts.items()
            if (main := headline(settings.metrics_of(name).values(), each.metrics))
        },
        "summary": list(dict.fromkeys(metric.name for metric in in_order(declared) if metric.in_summary)),
        "verdicts": [asdict(gate) for name in settings.gates for gate in verdicts[name].gates],
        "notices": [asdict(notice) for each in verdicts.values() for notice in each.notices],
    }


def main(job_file: str) -> None:
    given, settings = json.load(sys.stdin), VerdictSettings.from_json(read_json(Path(job_file))["settings"])
    bases = {name: Base(**fields) for name, fields in given["bases"].items()}
    print(json.dumps(review(settings, given["stale"], bases)))


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_USER_ERROR)
