"""What the stages before have written of each target."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.lib.core.files import read_json
from stages.report.gates import Notice, Verdict, notices, read_metrics, verdicts

COLORS = 8
KINDS = {"cut": "float cut", "coreml": "Core ML", "hailo": "Hailo"}


@dataclass(frozen=True)
class Target:
    name: str
    section: str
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
        """A few words on what it is, such as 'INT8 static, minmax, cut'."""
        settings = self.provenance.get("settings", {})
        if settings.get("from"):
            return "ONNX, made elsewhere"
        words = [KINDS.get(self.section, "ONNX")]
        if self.section == "quantize":
            words += {"static": ["INT8", settings.get("method")], "dynamic": ["INT8 dynamic"]}.get(
                settings.get("mode", ""), [settings.get("mode")]
            )
        words += [settings.get(key) for key in ("arch", "precision", "compress")]
        words += ["cut"] if settings.get("cut") and self.section != "cut" else []
        return ", ".join(str(word) for word in words if word and word != "none")


@dataclass(frozen=True)
class Model:
    name: str
    task: dict[str, Any]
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


def load_models(settings: dict[str, Any]) -> list[Model]:
    """Those that have a target."""
    models = {name: Model(name, entry["task"], []) for name, entry in settings["models"].items()}
    for name, entry in settings["targets"].items():
        siblings, metrics = models[entry["model"]].targets, read_metrics(name)
        details, layers, provenance = (_result(name, part) for part in ("details", "layers", "provenance"))
        gates = verdicts(name, settings["gates"].get(name, {}), metrics)
        color = f"c{len(siblings) % COLORS}"
        siblings.append(
            Target(name, entry["section"], color, metrics, gates, notices(name, metrics), details, layers, provenance)
        )
    return [model for model in models.values() if model.targets]


def _result(name: str, part: str) -> dict[str, Any]:
    path = Path("build/results", name, f"{part}.json")
    return read_json(path) if path.is_file() else {}
