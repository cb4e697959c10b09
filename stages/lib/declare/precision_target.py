"""What the targets share that build in one of three precisions, with the default recipe for INT8."""

from typing import Literal, TypeVar

from stages.lib.declare.metrics import TIMINGS, Metric
from stages.lib.declare.settings import Key, KeyProblem
from stages.lib.declare.target import Target, TargetSettings


class PrecisionSettings(TargetSettings):
    precision: Literal["int8", "fp16", "fp32"] = "int8"
    """`int8` calibrates on images. `fp16` halves the stored weights, and is scored in float32."""
    keep_float: list[str] | None = None
    """Names or globs of nodes that stay float with `int8`, besides those that edgekiln's recipe chooses."""

    @property
    def advice(self) -> str:
        """What to try if the artifact has lost accuracy."""
        return {
            "int8": "List the nodes at the top of `tensors` in layers.json in `keep_float`, or use `precision: fp16`.",
            "fp16": "Use `precision: fp32`.",
            "fp32": "Run `edgekiln verify` on it.",
        }[self.precision]


S = TypeVar("S", bound=PrecisionSettings)


class PrecisionTarget(Target[S]):
    def metrics(self) -> list[Metric]:
        return [*super().metrics(), *TIMINGS]

    def details(self) -> list[str]:
        return [self.settings.precision.replace("int", "INT"), *super().details()]

    def advice(self) -> str:
        return self.settings.advice

    def needs_statistics(self) -> bool:
        return self.settings.precision == "int8"

    def check(self) -> None:
        if self.needs_statistics() and not self.model.images:
            remedy = f"Set `models.{self.settings.model}.images`, or use `precision: fp16`."
            raise KeyProblem("model", f"INT8 calibrates on real samples. {remedy}")

    def warnings(self) -> list[tuple[Key, str]]:
        if self.settings.keep_float and not self.needs_statistics():
            return [(("keep_float",), f"this has no effect with `precision: {self.settings.precision}`.")]
        return []
