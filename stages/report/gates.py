"""The gates' verdicts, and the faults that are called out with no gate. It reads metrics/ and nothing else.

`python -m stages.report.gates REPORT_JOB` prints them as JSON, so `edgekiln check` goes by this project's own rules.
Standard input holds a JSON object with the fields of a `Base` for each target that is compared with a revision.
"""

import json
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stages.lib.core.errors import UserError
from stages.lib.core.files import read_json
from stages.lib.core.job import EXIT_USER_ERROR
from stages.lib.core.metrics import Metric, headline, in_order
from stages.lib.core.notices import Notice, is_clear, score_notices, speed_notices
from stages.report.devices import device_notices, read_devices
from stages.report.settings import ReportSettings, TargetEntry
from stages.report.verdicts import Base, Metrics, verdicts

FORMAT = 1


def read_metrics(target: TargetEntry) -> Metrics:
    """A target's scores and timings together; empty if it has not been built."""
    metrics: Metrics = {}
    for path in map(Path, target.metric_files):
        try:
            metrics |= read_json(path) if path.is_file() else {}
        except (ValueError, TypeError):
            raise UserError(
                f"{path} is not a JSON object; is a merge unfinished? Run `dvc repro` to write it again."
            ) from None
    return metrics


def notices(settings: ReportSettings, target: str, metrics: Metrics, base: Base | None = None) -> list[Notice]:
    if not metrics:
        return [Notice(target, "unbuilt", "not built yet. Run `dvc repro`.")]
    declared = settings.metrics_of(target).values()
    found = score_notices(target, metrics, declared, settings.targets[target].advice) + speed_notices(target, metrics)
    found += stated_warnings(target, metrics)
    for device in read_devices(target, metrics).values():
        found += device_notices(target, device, metrics, declared)
    if main := headline(declared, metrics):
        found += _fine_limits(settings, target, main, metrics.get("margin"))
        found += _regressions(target, main, metrics, base) if base else []
    return found


def stated_warnings(target: str, metrics: Metrics) -> list[Notice]:
    """A target calls something out by writing a sentence into its metrics, under a key that ends in `_warning`."""
    return [Notice(target, key.removesuffix("_warning"), metrics[key]) for key in metrics if key.endswith("_warning")]


def _fine_limits(settings: ReportSettings, target: str, metric: Metric, margin: float | None) -> Iterator[Notice]:
    gate = settings.gates.get(target, {}).get(metric.name)
    for bound, limit in gate.to_json("max_drop", "max_regression").items() if gate and margin else ():
        if limit is not None and limit < margin:
            message = (
                f"the gate `{bound}: {limit:g}` on {metric.name} is finer than the holdout can resolve, which is "
                f"\N{PLUS-MINUS SIGN}{margin:g}, so chance may decide it. Score more images, or widen the gate."
            )
            yield Notice(target, "imprecise", message)


def _regressions(target: str, metric: Metric, metrics: Metrics, base: Base) -> Iterator[Notice]:
    value, before = metrics[metric.name], base.metrics.get(metric.name)
    if not isinstance(before, int | float):
        return
    margin = math.hypot(metrics.get("margin") or 0, base.metrics.get("margin") or 0)
    if is_clear(metric.worse_by(value, before), before, margin):
        caveat = base.caveat(metric, metrics)
        message = f"{metric.name} is clearly worse than at {base.revision}: {value:g}, against {before:g}"
        yield Notice(target, "regression", f"{message}, which was {caveat}." if caveat else f"{message}.")


def review(settings: ReportSettings, bases: Mapping[str, Base]) -> dict[str, Any]:
    """Of every target in the report's job."""
    metrics = {name: read_metrics(target) for name, target in settings.targets.items()}
    declared = [metric for model in settings.models.values() for metric in model.metrics.values()]
    judged = (verdicts(settings, name, metrics[name], bases.get(name)) for name in settings.gates)
    called_out = (notices(settings, name, found, bases.get(name)) for name, found in metrics.items())
    return {
        "format": FORMAT,
        "metrics": metrics,
        "devices": {
            name: {label: asdict(device) for label, device in read_devices(name, found).items()}
            for name, found in metrics.items()
        },
        "summary": list(dict.fromkeys(metric.name for metric in in_order(declared) if metric.in_summary)),
        "verdicts": [asdict(verdict) for group in judged for verdict in group],
        "notices": [asdict(notice) for group in called_out for notice in group],
    }


def main(job_file: str) -> None:
    bases = {name: Base(**fields) for name, fields in json.load(sys.stdin).items()}
    print(json.dumps(review(ReportSettings.from_json(read_json(Path(job_file))["settings"]), bases)))


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_USER_ERROR)
