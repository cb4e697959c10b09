"""The one verdict on a target, which `check`, `export`, `measure`, the report and the table after a build all show.

With no option, a target fails when a gate fails or cannot be judged, when its scores are out of date, when it has
collapsed or a doubt voids its score, when it has clearly lost accuracy from float or from the base and no gate says
how much is acceptable, and when its model has an `unconfirmed` guess.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import Metric, headline
from stages.lib.declare.notices import Notice, score_notices, speed_notices
from stages.lib.step.files import read_json
from stages.verdict.base import Base, Metrics, base_notices
from stages.verdict.devices import Device, device_notices, read_devices
from stages.verdict.gates import Outcome, judge_gates
from stages.verdict.settings import TargetEntry, VerdictSettings


@dataclass(frozen=True)
class Verdict:
    metrics: Metrics
    """Its scores and timings together; empty if it has not been built."""
    devices: dict[str, Device]
    gates: list[Outcome]
    notices: list[Notice]

    @property
    def failed_gates(self) -> list[Outcome]:
        return [gate for gate in self.gates if gate.passed is False]

    @property
    def passed(self) -> bool:
        return not (self.failed_gates or any(notice.fails for notice in self.notices))

    def summary(self) -> dict[str, Any]:
        """As `check --json` and an export's manifest hold it."""
        said = [({"kind": each.kind, "message": each.message}, each.fails) for each in self.notices]
        said += [({"kind": "gate", "message": gate.failure}, True) for gate in self.failed_gates]
        reasons, notes = ([each for each, fails in said if fails == wanted] for wanted in (True, False))
        return {"passed": self.passed, "built": bool(self.metrics), "reasons": reasons, "notes": notes}


def verdict(settings: VerdictSettings, target: str, stale: str | None = None, base: Base | None = None) -> Verdict:
    """Only the host can tell why the scores are `stale`, and what the `base` was."""
    entry, base = settings.targets[target], base or Base()
    metrics, declared = read_metrics(entry), list(settings.metrics_of(target).values())
    devices = read_devices(target, metrics)
    gates = judge_gates(settings, target, metrics, devices, base)

    def limited(bound: str) -> set[str]:
        """The metrics for which a gate says how much loss of this kind is acceptable."""
        bounds = {metric.name: (bound, "max" if metric.lower_is_better else "min") for metric in declared}
        return {gate.metric for gate in gates if gate.passed is not None and gate.bound in bounds.get(gate.metric, ())}

    if not stale and not metrics and base.metrics:
        stale = f"it had scores at {base.revision}, and has none now. Run `dvc repro`."
    notices = [Notice(target, "stale", stale, fails=True)] if stale else []
    if guessed := settings.models[entry.model].unconfirmed:
        message = (
            f"the model's {' and '.join(f'`{key}`' for key in guessed)} may be wrong, as a guess that nobody has "
            f"confirmed. Check that in params.yaml, then delete `models.{entry.model}.unconfirmed`."
        )
        notices.append(Notice(target, "unconfirmed", message, fails=True))
    if metrics:
        notices += score_notices(target, metrics, declared, entry.advice, limited("max_drop"))
        notices += base_notices(target, metrics, declared, base, limited("max_regression"))
        notices += speed_notices(target, metrics) + stated_warnings(target, metrics)
        notices += [each for device in devices.values() for each in device_notices(target, device, metrics, declared)]
        notices += _fine_limits(target, gates, headline(declared, metrics), metrics.get("margin"))
    elif not stale:
        notices.append(Notice(target, "unbuilt", "not built yet. Run `dvc repro`."))
    return Verdict(metrics, devices, gates, notices)


def read_metrics(target: TargetEntry) -> Metrics:
    metrics: Metrics = {}
    for path in map(Path, target.metric_files):
        try:
            metrics |= read_json(path) if path.is_file() else {}
        except (ValueError, TypeError):
            raise UserError(
                f"{path} is not a JSON object; is a merge unfinished? Run `dvc repro` to write it again."
            ) from None
    return metrics


def stated_warnings(target: str, metrics: Metrics) -> list[Notice]:
    """A target calls something out by writing a sentence into its metrics, under a key that ends in `_warning`."""
    return [Notice(target, key.removesuffix("_warning"), metrics[key]) for key in metrics if key.endswith("_warning")]


def _fine_limits(target: str, gates: list[Outcome], main: Metric | None, margin: float | None) -> Iterator[Notice]:
    for gate in gates:
        if main and gate.metric == main.name and gate.bound not in ("min", "max") and gate.limit < (margin or 0):
            message = (
                f"the gate `{gate.bound}: {gate.limit:g}` on {main.name} is finer than the holdout can resolve, which "
                f"is \N{PLUS-MINUS SIGN}{margin:g}, so chance may decide it. Score more images, or widen the gate."
            )
            yield Notice(target, "imprecise", message)
