"""The gates' verdicts, and the faults that are called out with no gate. It reads metrics/ and nothing else.

`python -m stages.report.gates REPORT_JOB` prints them as JSON: so `edgekiln check` goes by this project's own rules.
"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stages.lib.core.errors import UserError, suggest
from stages.lib.core.files import read_json
from stages.lib.core.job import EXIT_USER_ERROR

FORMAT = 1
FLOAT_AGAINST_ITSELF = {"agreement": 100.0, "cosine": 1.0, "ssim": 1.0, "speedup": 1.0, "max_abs_diff": 0.0}
LOWER_IS_BETTER = ("size_bytes", "latency_ms", "max_abs_diff")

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


@dataclass(frozen=True)
class Notice:
    target: str
    kind: str
    message: str


def read_metrics(name: str) -> Metrics:
    """A target's scores and timings together; empty if it has not been built."""
    metrics: Metrics = {}
    for path in (Path("metrics", f"{name}.json"), Path("metrics", f"{name}.speed.json")):
        try:
            metrics |= read_json(path) if path.is_file() else {}
        except (ValueError, TypeError):
            raise UserError(
                f"{path} is not a JSON object; is a merge unfinished? Run `dvc repro` to write it again."
            ) from None
    return metrics


def baseline(metrics: Metrics, metric: str) -> float | None:
    """The float model's own value."""
    return metrics.get(f"float_{metric}", FLOAT_AGAINST_ITSELF.get(metric))


def verdicts(target: str, gates: dict[str, dict[str, float | None]], metrics: Metrics) -> list[Verdict]:
    return [
        _verdict(target, metric, bound, limit, metrics)
        for metric, bounds in gates.items()
        for bound, limit in bounds.items()
        if limit is not None
    ]


def _verdict(target: str, metric: str, bound: str, limit: float, metrics: Metrics) -> Verdict:
    value, reference = metrics.get(metric), baseline(metrics, metric)
    if not isinstance(value, int | float) or (bound == "max_drop" and reference is None):
        note = f"not measured.{suggest(metric, metrics.keys() - {metric})}" if metrics else "not built: run `dvc repro`"
        return Verdict(target, metric, bound, limit, False, note=note)
    if bound != "max_drop":
        return Verdict(
            target, metric, bound, limit, value >= limit if bound == "min" else value <= limit, value, reference
        )
    assert reference is not None
    # Rounded, or 24.48 - 23.48 would be over 1.
    drop = round(value - reference if metric in LOWER_IS_BETTER else reference - value, 9)
    note = f"{drop:g} worse than float" if drop > 0 else "no worse than float"
    return Verdict(target, metric, bound, limit, drop <= limit, value, reference, note)


def notices(target: str, metrics: Metrics) -> list[Notice]:
    found = [] if metrics else [Notice(target, "unbuilt", "not built yet. Run `dvc repro`.")]
    if "collapsed" in metrics:
        found.append(Notice(target, "collapsed", f"collapsed: {metrics['collapsed']}. Do not ship it."))
    # A report is read on other machines, so "this CPU" would mislead.
    cpu = metrics.get("cpu", "the CPU that ran it")
    if "slowest_ops" in metrics:
        message = f"slower than float on {cpu} ({metrics['speedup']:g}x). The time went to {metrics['slowest_ops']}."
        found.append(Notice(target, "slow", message))
    if metrics.get("int8_saturates"):
        message = (
            f"INT8 kernels saturate on {cpu} (no VNNI), so it may score lower there than on other CPUs. "
            "To deploy on such a CPU, set `reduce_range: true`."
        )
        found.append(Notice(target, "saturates", message))
    return found


def review(settings: dict[str, Any]) -> dict[str, Any]:
    """Of every target in the report's job."""
    metrics = {name: read_metrics(name) for name in settings["targets"]}
    return {
        "format": FORMAT,
        "metrics": metrics,
        "verdicts": [
            asdict(v) for name, gates in settings["gates"].items() for v in verdicts(name, gates, metrics[name])
        ],
        "notices": [asdict(notice) for name, found in metrics.items() for notice in notices(name, found)],
    }


if __name__ == "__main__":
    try:
        print(json.dumps(review(read_json(Path(sys.argv[1]))["settings"])))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_USER_ERROR)
