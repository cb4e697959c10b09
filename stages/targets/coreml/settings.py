"""The `coreml` section."""

import re
from dataclasses import field
from typing import Annotated, Literal

from stages.lib.declare.settings import Count, DataPath, Expecting, KeyProblem, Section, shown
from stages.lib.declare.target import WrappingSettings


class Metadata(Section):
    author: str | None = None
    """Shown in Xcode, as are the keys below."""
    license: str | None = None
    """The model's licence."""
    version: str | None = None
    """The model's version."""
    description: str | None = None
    """Absent: the source and the preprocessing."""
    user: dict[str, str] = field(default_factory=dict)
    """Fields of your own."""
    descriptions: dict[str, str] = field(default_factory=dict)
    """A description for each input and output, by its name in the package."""


class CoremlSettings(WrappingSettings):
    toolchain: Literal["coreml", "coreml-torch"] = "coreml"
    """Convert with onnx2coreml, or through PyTorch."""
    precision: Literal["fp16", "fp32"] = "fp16"
    """The precision of weights and arithmetic."""
    keep_fp32: Annotated[Literal["auto"] | list[str], Expecting("`auto`, or a list of MIL op types")] = "auto"
    """MIL op types that stay in fp32. `auto` finds what overflows or degrades on real samples."""
    compress: Literal["none", "int8", "palette4", "palette6", "palette8"] = "none"
    """Weight compression: 8-bit integers with per-channel scales, or per-layer palettes of 4, 6 or 8 bits."""
    deployment_target: Literal["iOS15", "iOS16", "iOS17", "iOS18", "iOS26"] = "iOS17"
    """The oldest system that must run the package."""
    holdout_samples: Count = 32
    """How many of the model's holdout samples to evaluate on. The check on Linux is slow."""
    rename: dict[str, str] = field(default_factory=dict)
    """New names for inputs and outputs, by their names in the model or at the cut."""
    classes: Annotated[DataPath | list[str], Expecting("a file under data/, or a list of names")] | None = None
    """Class names, as a list or as the lines of a file. With the task `classification`, they make a classifier."""
    metadata: Metadata = field(default_factory=Metadata)
    """What Xcode shows."""

    def validate(self) -> None:
        if self.precision == "fp32" and self.changed("keep_fp32"):
            raise KeyProblem("keep_fp32", "with `precision: fp32` everything is in fp32. Remove one of the two.")
        if self.compress != "none" and self.deployment_target == "iOS15":
            raise KeyProblem("compress", "compressed weights need `deployment_target: iOS16` or later.")
        for old, new in self.rename.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", new):
                raise KeyProblem(
                    ("rename", old),
                    f"Xcode makes a Swift name of {shown(new)}, so use letters, digits and '_', and no digit first.",
                )
        if isinstance(self.classes, list) and not (self.classes and all(name.strip() for name in self.classes)):
            raise KeyProblem("classes", "give every class a name, or remove this key.")

    @property
    def other_toolchain(self) -> str:
        return "coreml-torch" if self.toolchain == "coreml" else "coreml"

    @property
    def surveys_fp16(self) -> bool:
        """Whether samples decide which ops stay in fp32."""
        return self.precision == "fp16" and self.keep_fp32 == "auto"
