"""The `coreml` target: its stages, and how its settings must fit the model's."""

from typing import Any

from stages.lib.declare.settings import Key
from stages.lib.declare.stage import (
    ARTIFACT,
    CALIBRATION,
    FLOAT_CHECKED,
    GRAPH,
    NAMED_FILES,
    Stage,
    Step,
    Work,
    scoring_stage,
    scoring_steps,
)
from stages.lib.declare.target import FirstEntry, ModelFacts, NamedFile, WrappingTarget
from stages.targets.coreml.settings import CoremlSettings

CONVERT = Stage("coreml", [GRAPH, CALIBRATION, NAMED_FILES, FLOAT_CHECKED], [ARTIFACT, "build/coreml/{name}"])
EVALUATE = scoring_stage("evaluate-coreml")


class CoremlTarget(WrappingTarget[CoremlSettings]):
    """Core ML packages."""

    title = "Core ML"
    settings_class = CoremlSettings
    stages = (CONVERT, EVALUATE)
    caveat = "Core ML was scored by edgekiln's interpreter, not on Apple's runtime."
    caveat_when = {"runtime": "mil-interpreter"}  # noqa: RUF012 (declared as a ClassVar in Target)

    @classmethod
    def first_entry(cls, facts: ModelFacts) -> FirstEntry:
        return FirstEntry("ios")

    def jobs(self) -> list[Work]:
        settings = self.settings
        convert = [Step("stages.targets.coreml.stage_in"), Step("stages.targets.coreml.convert", settings.toolchain)]
        # Whichever route made a package, the small toolchain runs it: that one also installs on macOS.
        evaluate = scoring_steps(Step("stages.targets.coreml.predict", "coreml"))
        converting = self.building_settings(without=("holdout_samples",))
        return [
            Work(CONVERT, convert, converting, preprocess=True, task=self._task_for_converting()),
            self.scoring(EVALUATE, evaluate, settings.to_json("holdout_samples")),
        ]

    def details(self) -> list[str]:
        compression = [] if self.settings.compress == "none" else [self.settings.compress]
        return [self.settings.precision, *compression, *super().details()]

    def advice(self) -> str:
        if self.settings.compress != "none":
            return "Try a milder `compress`."
        return "List op types in `keep_fp32`, or set `precision: fp32`."

    def smaller(self) -> list[str]:
        return ["precision=fp16 compress=none,int8,palette6,palette4"]

    def files(self) -> dict[str, NamedFile]:
        return {"classes": NamedFile(path=self.settings.classes)} if isinstance(self.settings.classes, str) else {}

    def warnings(self) -> list[tuple[Key, str]]:
        message = "16 values for each layer ruin many small models. Set a gate on this target's score."
        return [*super().warnings(), *([(("compress",), message)] if self.settings.compress == "palette4" else [])]

    def _task_for_converting(self) -> dict[str, Any] | None:
        """Without the task's thresholds, so that a change to one converts nothing again."""
        task = self.model.task
        if self.settings.nms:
            return (task.for_building() or {}) | task.to_json("classes")
        # The task decides only whether `classes` makes the package a classifier.
        return task.to_json("type", "outputs", "function") if self.settings.classes else None


TARGET = CoremlTarget
