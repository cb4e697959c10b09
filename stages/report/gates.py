"""The gates' verdicts, and the faults that are called out with no gate. It reads metrics/ and nothing else.

`python -m stages.report.gates REPORT_JOB` prints them as JSON: so `edgekiln check` goes by this project's own rules.
"""

import json
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from stages.lib.core.errors import UserError, suggest
from stages.lib.core.files import read_json
from stages.lib.core.job import EXIT_USER_ERROR
from stages.lib.core.metrics import Metric, in_order
from stages.lib.core.notices import Notice, speed_notices
from stages.report.settings import ReportSettings, TargetEntry

FORMAT = 1

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    target: str
    metric: str
    bound: str
    limit: float
    passed: bool
    value: float | None = None
    baseline: float | None = None
    note: str = ""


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


def baseline(metrics: Metrics, metric: Metric) -> float | None:
    """The float model's own value."""
    return metrics.get(f"float_{metric.name}", metric.of_float)


def verdicts(settings: ReportSettings, target: str, metrics: Metrics) -> list[Verdict]:
    declared = {name: metric for metric in settings.metrics_of(target).values() for name in metric.names}
    return [
        judge(target, replace(declared[name], name=name), bound, limit, metrics)
        for name, gate in settings.gates.get(target, {}).items()
        for bound, limit in gate.to_json().items()
        if limit is not None
    ]


def judge(target: str, declared: Metric, bound: str, limit: float, metrics: Metrics) -> Verdict:
    metric = declared.name
    value, reference = metrics.get(metric), baseline(metrics, declared)
    if not isinstance(value, int | float) or (bound == "max_drop" and reference is None):
        note = f"not measured.{suggest(metric, metrics.keys() - {metric})}" if metrics else "not built: run `dvc repro`"
        return Verdict(target, metric, bound, limit, False, note=note)
    if bound != "max_drop":
        return Verdict(
            target, metric, bound, limit, value >= limit if bound == "min" else value <= limit, value, reference
        )
    assert reference is not None
    # Rounded, or 24.48 - 23.48 would be over 1.
    drop = round(value - reference if declared.lower_is_better else reference - value, 9)
    note = f"{drop:g} worse than float" if drop > 0 else "no worse than float"
    return Verdict(target, metric, bound, limit, drop <= limit, value, reference, note)


def notices(target: str, metrics: Metrics) -> list[Notice]:
    found = [] if metrics else [Notice(target, "unbuilt", "not built yet. Run `dvc repro`.")]
    if "collapsed" in metrics:
        found.append(Notice(target, "collapsed", f"collapsed: {metrics['collapsed']}. Do not ship it."))
    return found + speed_notices(target, metrics)


def review(settings: ReportSettings) -> dict[str, Any]:
    """Of every target in the report's job."""
    metrics = {name: read_metrics(target) for name, target in settings.targets.items()}
    declared = [metric for model in settings.models.values() for metric in model.metrics.values()]
    return {
        "format": FORMAT,
        "metrics": metrics,
        "summary": list(dict.fromkeys(metric.name for metric in in_order(declared) if metric.in_summary)),
        "verdicts": [asdict(verdict) for name in settings.gates for verdict in verdicts(settings, name, metrics[name])],
        "notices": [asdict(notice) for name, found in metrics.items() for notice in notices(name, found)],
    }


if __name__ == "__main__":
    try:
        print(json.dumps(review(ReportSettings.from_json(read_json(Path(sys.argv[1]))["settings"]))))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_USER_ERROR)
