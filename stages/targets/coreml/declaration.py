"""The `coreml` target: its stages, and how its settings must fit the model's."""

from stages.lib.core.first_entry import FirstEntry, ModelFacts
from stages.lib.core.requests import NamedFile
from stages.lib.core.scoring_steps import scoring_steps
from stages.lib.core.settings import Key, KeyProblem
from stages.lib.core.stage import (
    ARTIFACT,
    CALIBRATION,
    GRAPH,
    NAMED_FILES,
    Stage,
    Step,
    Work,
    scoring_stage,
)
from stages.lib.core.target import Target
from stages.targets.coreml.settings import CoremlSettings

CONVERT = Stage("coreml", [GRAPH, CALIBRATION, NAMED_FILES], [ARTIFACT, "build/coreml/{name}"])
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
        # The task decides only whether `classes` makes the package a classifier.
        task = self.model.task.to_json("type", "outputs", "function") if settings.classes else None
        return [
            Work(CONVERT, convert, settings.to_json(without=("holdout_samples",)), preprocess=True, task=task),
            self.scoring(EVALUATE, evaluate, settings.to_json("holdout_samples")),
        ]

    def details(self) -> list[str]:
        compression = [] if self.settings.compress == "none" else [self.settings.compress]
        return [self.settings.precision, *compression, *super().details()]

    def advice(self) -> str:
        if self.settings.compress != "none":
            return "Try a milder `compress`."
        return "List op types in `keep_fp32`, or set `precision: fp32`."

    def files(self) -> dict[str, NamedFile]:
        return {"classes": NamedFile(path=self.settings.classes)} if isinstance(self.settings.classes, str) else {}

    def check(self) -> None:
        if self.settings.input == "image" and self.model.preprocess.function:
            raise KeyProblem("input", "`preprocess.function` cannot go into a package. Use `input: tensor`.")

    def warnings(self) -> list[tuple[Key, str]]:
        if self.settings.compress == "palette4":
            message = "16 values for each layer ruin many small models. Set a gate on this target's score."
            return [(("compress",), message)]
        return []


TARGET = CoremlTarget
