"""The `coreml` target: its stages, and how its settings must fit the model's."""

from typing import Any

from stages.lib.declare.settings import Key, KeyProblem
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
from stages.lib.declare.target import FirstEntry, ModelFacts, NamedFile, Target
from stages.targets.coreml.settings import CoremlSettings

CONVERT = Stage("coreml", [GRAPH, CALIBRATION, NAMED_FILES, FLOAT_CHECKED], [ARTIFACT, "build/coreml/{name}"])
EVALUATE = scoring_stage("evaluate-coreml")


class CoremlTarget(Target[CoremlSettings]):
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
        converting = settings.to_json(without=("holdout_samples",)) | {"input": self._input_kind()}
        return [
            Work(CONVERT, convert, converting, preprocess=True, task=self._task_for_converting()),
            self.scoring(EVALUATE, evaluate, settings.to_json("holdout_samples")),
        ]

    def details(self) -> list[str]:
        compression = [] if self.settings.compress == "none" else [self.settings.compress]
        return [self.settings.precision, *compression, *(["NMS"] if self.settings.nms else []), *super().details()]

    def advice(self) -> str:
        if self.settings.compress != "none":
            return "Try a milder `compress`."
        return "List op types in `keep_fp32`, or set `precision: fp32`."

    def files(self) -> dict[str, NamedFile]:
        return {"classes": NamedFile(path=self.settings.classes)} if isinstance(self.settings.classes, str) else {}

    def check(self) -> None:
        if self.settings.input == "image" and self.model.preprocess.function:
            raise KeyProblem("input", "`preprocess.function` cannot go into a package. Use `input: tensor`.")
        if self.settings.nms and self.model.task.type != "detection":
            problem = f"this gives detections, so `models.{self.settings.model}.task.type` must be `detection`."
            raise KeyProblem("nms", problem)
        if self.settings.nms and self.model.task.function:
            raise KeyProblem("nms", "`task.function` cannot go into a package. Use a `task.format`, or remove `nms`.")

    def warnings(self) -> list[tuple[Key, str]]:
        if self.settings.compress == "palette4":
            message = "16 values for each layer ruin many small models. Set a gate on this target's score."
            return [(("compress",), message)]
        if self.settings.nms and self.settings.input is None and self._input_kind() == "tensor":
            return [(("nms",), "this package cannot take an image, so it takes a tensor, and Vision cannot run it.")]
        return []

    def _input_kind(self) -> str:
        """`nms` is for Vision, which gives a model images."""
        settings, preprocess = self.settings, self.model.preprocess
        can_take_images = not (
            preprocess.function or preprocess.channels == 4 or (settings.cut and settings.cut.inputs)
        )
        return settings.input or ("image" if settings.nms and can_take_images else "tensor")

    def _task_for_converting(self) -> dict[str, Any] | None:
        """Without the task's thresholds, so that a change to one converts nothing again."""
        task = self.model.task
        if self.settings.nms:
            return (task.for_building() or {}) | task.to_json("classes")
        # The task decides only whether `classes` makes the package a classifier.
        return task.to_json("type", "outputs", "function") if self.settings.classes else None


TARGET = CoremlTarget
