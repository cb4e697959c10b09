"""How a stage is declared. dvc.yaml and the job files are both made from these declarations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# In a path, {name} stands for the target or the model that a job is for, and {model} for the model.
SOURCE = "build/models/{model}/plan/source.json"
CALIBRATION = "build/models/{model}/plan/calibration.json"
HOLDOUT = "build/models/{model}/plan/holdout.json"
MASKS = "build/models/{model}/plan/masks.bin"
NAMED_FILES = "build/models/{model}/plan/files/{name}.json"
# Beside the plan and not in it, since a clone works out the hash of that folder from what later stages have read of it.
PRIVATE = "build/models/{model}/private.json"
GRAPH = "build/models/{model}/graph"
FLOAT_CHECKED = "build/models/{model}/checked"
STATISTICS = "build/models/{model}/statistics"
ARTIFACT = "artifacts/{name}"
RESULTS = "build/results/{name}"
METRICS = "metrics/{name}.json"
SPEED = "metrics/{name}.speed.json"


@dataclass(frozen=True)
class Plot:
    path: str
    x: str
    y: str


@dataclass(frozen=True)
class Memo:
    """Results that several jobs need, and that are too large for DVC's cache.

    A job's first step writes them to SCRATCH/memo/ unless it finds `job.kept_memo`. The host keeps that folder, for a
    while, for each job with the same `inputs`, `settings`, `preprocess`, first toolchain, and code of `module`.
    """

    module: str
    """Without `stages.` in front, since whatever spells out a module's whole name is rerun when it is edited."""
    inputs: Sequence[str]
    settings: Sequence[str] = ()


FLOAT_PASS = Memo("lib.scoring.baseline", (GRAPH, HOLDOUT), ["holdout_samples"])


@dataclass(frozen=True)
class Stage:
    """DVC caches `outputs`, and git keeps `metrics` and `plots`."""

    name: str
    inputs: Sequence[str]
    outputs: Sequence[str] = ()
    metrics: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    quiet: bool = False
    """It takes timings, so it needs the machine to itself."""
    memo: Memo | None = None

    @property
    def written(self) -> list[str]:
        return [*self.outputs, *self.metrics, *(plot.path for plot in self.plots)]


@dataclass(frozen=True)
class Step:
    """A module whose `main(job)` runs in a toolchain under docker/."""

    module: str
    toolchain: str = "onnx"
    options: Mapping[str, Any] = field(default_factory=dict)
    """What the host needs to know: `sdk` and `gpu`."""


@dataclass(frozen=True)
class Work:
    """One run of a stage. It reruns when anything here changes, so give it only the settings that it reads."""

    stage: Stage
    steps: Sequence[Step]
    settings: Mapping[str, Any] = field(default_factory=dict)
    preprocess: bool = False
    """Whether it gets the model's `preprocess`."""
    task: Mapping[str, Any] | None = None
    """The keys of the model's `task` that it gets."""


def scoring_stage(name: str, *inputs: str) -> Stage:
    """A stage that scores the artifact on the holdout with stages.lib.scoring."""
    plots = Plot("plots/{name}/outputs.json", "sqnr_db", "output"), Plot("plots/{name}/classes.json", "ap", "class")
    return Stage(name, (ARTIFACT, *inputs, GRAPH, HOLDOUT, MASKS), [RESULTS], [METRICS], plots, memo=FLOAT_PASS)


def scoring_steps(predict: Step | None = None) -> list[Step]:
    """If the predictor needs a toolchain of its own, `predict` is the step that runs it there."""
    if predict is None:
        return [Step("stages.lib.scoring.evaluate")]
    return [Step("stages.lib.scoring.feed"), predict, Step("stages.lib.scoring.score")]
