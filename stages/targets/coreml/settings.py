"""The `coreml` section."""

import re
from typing import Annotated, Literal

from pydantic import Field, model_validator

from stages.config.jobs import JobMaker, JobSpec, Step
from stages.lib.core.model import Model
from stages.lib.core.settings import Count, DataPath, Key, KeyProblem, Section, expecting, shown
from stages.lib.core.target import Target, scored_outputs


class Metadata(Section):
    author: str | None = None
    """Shown in Xcode, as are the keys below."""
    license: str | None = None
    """The model's licence."""
    version: str | None = None
    """The model's version."""
    description: str | None = None
    """Absent: the source and the preprocessing."""
    user: dict[str, str] = Field(default_factory=dict)
    """Fields of your own."""
    descriptions: dict[str, str] = Field(default_factory=dict)
    """A description for each input and output, by its name in the package."""


class CoremlTarget(Target):
    section = "coreml"

    toolchain: Literal["coreml", "coreml-torch"] = "coreml"
    """Convert with onnx2coreml, or through PyTorch."""
    precision: Literal["fp16", "fp32"] = "fp16"
    """The precision of weights and arithmetic."""
    keep_fp32: Annotated[Literal["auto"] | list[str], expecting("`auto`, or a list of MIL op types")] = "auto"
    """MIL op types that stay in fp32. `auto` finds what overflows or degrades on real samples."""
    compress: Literal["none", "int8", "palette4", "palette6", "palette8"] = "none"
    """Weight compression: 8-bit integers with a scale a channel, or a palette of 4, 6 or 8 bits a layer."""
    input: Literal["tensor", "image"] = "tensor"
    """With `image`, the package takes pixels and normalises them itself."""
    deployment_target: Literal["iOS15", "iOS16", "iOS17", "iOS18", "iOS26"] = "iOS17"
    """The oldest system that must run the package."""
    holdout_samples: Count = 32
    """How many of the model's holdout samples to evaluate on. The check on Linux is slow."""
    rename: dict[str, str] = Field(default_factory=dict)
    """New names for inputs and outputs, by their names in the model or at the cut."""
    classes: Annotated[DataPath | list[str], expecting("a file under data/, or a list of names")] | None = None
    """Class names: a file with one a line, or a list. With the task `classification`, the package is a classifier."""
    metadata: Metadata = Metadata()
    """What Xcode shows."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> "CoremlTarget":
        if self.precision == "fp32" and self.changed("keep_fp32"):
            raise KeyProblem("keep_fp32", "with `precision: fp32` everything is in fp32. Remove one of the two.")
        if self.compress != "none" and self.deployment_target == "iOS15":
            raise KeyProblem("compress", "compressed weights need `deployment_target: iOS16` or later.")
        if self.input == "image" and self.cut and self.cut.inputs:
            raise KeyProblem("input", "with `cut.inputs` the package does not start at the image. Remove one.")
        for old, new in self.rename.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", new):
                raise KeyProblem(
                    ("rename", old),
                    f"Xcode makes a Swift name of {shown(new)}, so use letters, digits and '_', and no digit first.",
                )
        if isinstance(self.classes, list) and not (self.classes and all(name.strip() for name in self.classes)):
            raise KeyProblem("classes", "give every class a name, or remove this key.")
        return self

    def files(self) -> dict[str, str]:
        return {"classes": self.classes} if isinstance(self.classes, str) else {}

    def check(self, model: Model) -> None:
        if self.input == "image" and model.preprocess.function:
            raise KeyProblem("input", "`preprocess.function` cannot go into a package. Use `input: tensor`.")

    def warnings(self) -> list[tuple[Key, str]]:
        if self.compress == "palette4":
            return [(("compress",), "16 values a layer ruins many small models. Set a gate on this target's score.")]
        return []

    def jobs(self, name: str, model: Model, make: JobMaker) -> list[JobSpec]:
        settings = self.settings()
        scoring = {"holdout_samples": settings.pop("holdout_samples")}
        convert = [Step("stages.targets.coreml.stage_in"), Step("stages.targets.coreml.convert", self.toolchain)]
        # Whichever route made a package, the small toolchain runs it: that one also installs on macOS.
        evaluate = [
            Step("stages.targets.coreml.feed"),
            Step("stages.targets.coreml.predict", "coreml"),
            Step("stages.targets.coreml.score"),
        ]
        outputs = [f"artifacts/{name}", f"build/coreml/{name}"]
        return [
            make("coreml", convert, outputs, settings, preprocess=True, task=True),
            make("evaluate-coreml", evaluate, scored_outputs(name), scoring, preprocess=True, task=True),
        ]
