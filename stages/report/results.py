"""What the stages before have written of each target."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.lib.core.files import read_json
from stages.lib.core.metrics import Metric, in_order
from stages.lib.core.notices import Notice
from stages.report.gates import Verdict, notices, read_metrics, verdicts
from stages.report.settings import ReportSettings, TargetEntry

COLORS = 8


@dataclass(frozen=True)
class Target:
    name: str
    entry: TargetEntry
    color: str
    metrics: dict[str, Any]
    verdicts: list[Verdict]
    notices: list[Notice]
    details: dict[str, Any]
    layers: dict[str, Any]
    provenance: dict[str, Any]

    @property
    def unfit(self) -> bool:
        return "collapsed" in self.metrics or not all(verdict.passed for verdict in self.verdicts)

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
        return next((target.provenance["source"] for target in self.targets if target.provenance), {})

    def has(self, metric: str) -> bool:
        return any(metric in target.metrics for target in self.targets)


def load_models(settings: ReportSettings) -> list[Model]:
    """Those that have a target."""
    models = {
        name: Model(name, entry.task["type"], {each.name: each for each in in_order(entry.metrics.values())}, [])
        for name, entry in settings.models.items()
    }
    for name, entry in settings.targets.items():
        siblings, metrics = models[entry.model].targets, read_metrics(entry)
        details, layers, provenance = (_result(name, part) for part in ("details", "layers", "provenance"))
        gates = verdicts(settings, name, metrics)
        color = f"c{len(siblings) % COLORS}"
        siblings.append(Target(name, entry, color, metrics, gates, notices(name, metrics), details, layers, provenance))
    return [model for model in models.values() if model.targets]


def _result(name: str, part: str) -> dict[str, Any]:
    path = Path("build/results", name, f"{part}.json")
    return read_json(path) if path.is_file() else {}
