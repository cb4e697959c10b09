"""What the stages before have written of each target."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.lib.core.files import read_json
from stages.lib.core.metrics import Metric, in_order
from stages.lib.core.notices import Notice
from stages.report.devices import Device, read_devices
from stages.report.gates import notices, read_metrics
from stages.report.settings import ReportSettings, TargetEntry
from stages.report.verdicts import Verdict, verdicts

COLORS = 8
FAULTS = {
    "collapsed": "collapsed",
    "stale": "out of date",
    "unscored": "not scored",
    "loss": "lost accuracy",
    "device_differs": "differs on a device",
}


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
    panels: list[dict[str, Any]]
    """Bar charts that the target wrote itself: each has a `title`, a `note`, and `rows` of name, length and figure."""
    devices: dict[str, Device]

    @property
    def failed(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.passed is False]

    @property
    def judged(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.passed is not None]

    @property
    def faults(self) -> list[str]:
        """A word or two for each notice that its gates' verdicts must not hide."""
        return list(dict.fromkeys(FAULTS[notice.kind] for notice in self.notices if notice.kind in FAULTS))

    @property
    def unfit(self) -> bool:
        return bool(self.faults or self.failed)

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


def load_models(settings: ReportSettings, stale: Mapping[str, str]) -> list[Model]:
    """Those that have a target."""
    models = {
        name: Model(name, entry.task["type"], {each.name: each for each in in_order(entry.metrics.values())}, [])
        for name, entry in settings.models.items()
    }
    for name, entry in settings.targets.items():
        siblings, metrics = models[entry.model].targets, read_metrics(entry)
        details, layers, provenance = (_result(name, part) for part in ("details", "layers", "provenance"))
        gates = verdicts(settings, name, metrics)
        called_out = notices(settings, name, metrics)
        called_out += [Notice(name, "stale", stale[name])] if metrics and name in stale else []
        color = f"c{len(siblings) % COLORS}"
        panels = _result(name, "panels").get("panels", [])
        records = details, layers, provenance, panels, read_devices(name, metrics)
        siblings.append(Target(name, entry, color, metrics, gates, called_out, *records))
    return [model for model in models.values() if model.targets]


def _result(name: str, part: str) -> dict[str, Any]:
    path = Path("build/results", name, f"{part}.json")
    return read_json(path) if path.is_file() else {}
