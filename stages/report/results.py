"""What the stages before have written of each target."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.lib.declare.metrics import Metric, in_order
from stages.lib.step.files import read_json
from stages.verdict.base import Base
from stages.verdict.settings import TargetEntry, VerdictSettings
from stages.verdict.verdict import Outcome, Verdict, verdict

COLORS = 8
# A notice of any other kind that fails a target is a doubt that voids its score.
VOID = "score void"
FAULTS = {
    "unscored": "not scored",
    "collapsed": "collapsed",
    "stale": "out of date",
    "loss": "lost accuracy",
    "regression": "worse than the base",
    "incomparable": "not comparable",
    "no_base": "not comparable",
    "unconfirmed": "unconfirmed",
}


@dataclass(frozen=True)
class Target:
    name: str
    entry: TargetEntry
    color: str
    verdict: Verdict
    details: dict[str, Any]
    layers: dict[str, Any]
    provenance: dict[str, Any]
    panels: list[dict[str, Any]]
    """Bar charts that the target wrote itself: each has a `title`, a `note`, and `rows` of name, length and figure."""

    @property
    def metrics(self) -> dict[str, Any]:
        return self.verdict.metrics

    @property
    def judged(self) -> list[Outcome]:
        return [gate for gate in self.verdict.gates if gate.passed is not None]

    @property
    def faults(self) -> list[str]:
        """A word or two for each reason that it fails, other than its gates."""
        return list(dict.fromkeys(FAULTS.get(each.kind, VOID) for each in self.verdict.notices if each.fails))

    @property
    def is_void(self) -> bool:
        """Whether its scores say nothing of the artifact as it is."""
        return not {VOID, FAULTS["stale"]}.isdisjoint(self.faults)

    @property
    def kind(self) -> str:
        """A few words on what it is, such as 'ONNX, INT8, minmax, cut'."""
        return ", ".join([self.entry.title, *self.entry.details])

    @property
    def caveat(self) -> str:
        return self.entry.caveat if self.entry.caveat_when.items() <= self.metrics.items() else ""


@dataclass(frozen=True)
class Model:
    name: str
    task_type: str
    metrics: dict[str, Metric]
    targets: list[Target]

    @property
    def fullest(self) -> Target:
        """The target scored on the most samples, whose float scores stand for the model."""
        return max(self.targets, key=lambda target: target.details.get("samples", 0))

    @property
    def source(self) -> dict[str, Any]:
        return next((target.provenance["source"] for target in self.targets if "source" in target.provenance), {})

    def has(self, metric: str) -> bool:
        return any(metric in target.metrics for target in self.targets)


def load_models(
    settings: VerdictSettings, stale: Mapping[str, str], bases: Mapping[str, Mapping[str, Any]]
) -> list[Model]:
    """Those that have a target."""
    models = {
        name: Model(name, entry.task["type"], {each.name: each for each in in_order(entry.metrics.values())}, [])
        for name, entry in settings.models.items()
    }
    for name, entry in settings.targets.items():
        siblings = models[entry.model].targets
        details, layers, provenance = (_result(name, part) for part in ("details", "layers", "provenance"))
        judged = verdict(settings, name, stale.get(name), Base(**bases.get(name, {})))
        panels = _result(name, "panels").get("panels", [])
        siblings.append(Target(name, entry, f"c{len(siblings) % COLORS}", judged, details, layers, provenance, panels))
    return [model for model in models.values() if model.targets]


def _result(name: str, part: str) -> dict[str, Any]:
    path = Path("build/results", name, f"{part}.json")
    return read_json(path) if path.is_file() else {}
