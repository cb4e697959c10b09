"""The `quantize` section."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from stages.config.gates import UNLABELLED
from stages.config.jobs import JobMaker, JobSpec, Step
from stages.lib.core.errors import suggest
from stages.lib.core.model import Model
from stages.lib.core.settings import DataPath, Key, KeyProblem, expecting
from stages.lib.core.target import Target, scored_outputs

_STATIC_KEYS = ("method", "format", "activations")
_INTEGER_KEYS = (*_STATIC_KEYS, "weights", "per_channel", "reduce_range")
_RECIPE_KEYS = ("mode", *_INTEGER_KEYS, "op_types", "keep_float")
_UNUSED_KEYS = {"static": (), "dynamic": _STATIC_KEYS, "fp16": _INTEGER_KEYS}


class QuantizeTarget(Target):
    section = "quantize"

    mode: Literal["static", "dynamic", "fp16"] = "static"
    """`static` calibrates on images; `dynamic` finds ranges as it runs; `fp16` halves the floats."""
    method: Literal["auto", "minmax", "percentile", "entropy", "mse"] = "auto"
    """How activation ranges are chosen. `auto` takes the least error after the activation function."""
    format: Literal["qdq", "qoperator"] = "qdq"
    """QuantizeLinear and DequantizeLinear pairs, or integer operators."""
    activations: Literal["uint8", "int8"] = "uint8"
    """The type of quantized activations."""
    weights: Literal["int8", "uint8"] = "int8"
    """The type of quantized weights."""
    per_channel: bool = True
    """One weight scale for each output channel."""
    reduce_range: bool = False
    """7-bit weights, for x86 CPUs without VNNI, whose INT8 kernels saturate. `keep_float: auto` is safe without it."""
    op_types: Annotated[list[str], Field(min_length=1)] | None = None
    """Quantize only these operators."""
    keep_float: Annotated[Literal["auto"] | list[str], expecting("`auto`, or a list of node names or globs")] = "auto"
    """Nodes that stay float. `auto` is edgekiln's recipe, and `[auto, NAME]` adds to it. A list of names and globs
    alone goes to ONNX Runtime's quantizer, and `[]` keeps none."""
    reach: Annotated[dict[str, float], Field(min_length=1)] | None = None
    """Keep as little in float as reaches these figures, such as `{agreement: 95}`. Any metric that needs no labels."""
    from_: DataPath | None = Field(None, alias="from")
    """Score and time an ONNX file made elsewhere, in place of building one."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> "QuantizeTarget":
        if self.needs_statistics() and (self.activations, self.weights) == ("int8", "uint8"):
            raise KeyProblem("weights", "ONNX Runtime has no kernels for uint8 weights with int8 activations.")
        if self.reach and not self.needs_statistics():
            raise KeyProblem("reach", "this needs `mode: static`, and no `from`.")
        if self.reach and self.keep_float != "auto" and "auto" not in self.keep_float:
            raise KeyProblem("reach", "this chooses what stays float, so add `auto` to the list in `keep_float`.")
        return self

    def files(self) -> dict[str, str]:
        return {"from": self.from_} if self.from_ else {}

    def needs_statistics(self) -> bool:
        return self.mode == "static" and not self.from_

    def check(self, model: Model) -> None:
        if self.needs_statistics() and not model.images:
            raise KeyProblem("model", f"static INT8 calibrates on real samples. Set `models.{self.model}.images`.")
        known = ["sqnr_db", "cosine", "max_abs_diff", *UNLABELLED.get(model.task.type, [])]
        for metric in self.reach or {}:
            if metric not in known:
                choices = f"For the task `{model.task.type}` it takes {', '.join(known)}."
                problem = f"`reach` sees no labels, and cannot tune for {metric!r}.{suggest(metric, known)} {choices}"
                raise KeyProblem(("reach", metric), problem)

    def warnings(self) -> list[tuple[Key, str]]:
        cause, unused = ("`from`", _RECIPE_KEYS) if self.from_ else (f"`mode: {self.mode}`", _UNUSED_KEYS[self.mode])
        found: list[tuple[Key, str]] = [
            ((key,), f"this has no effect with {cause}.") for key in unused if self.changed(key)
        ]
        if self.needs_statistics() and (self.format, self.activations) == ("qoperator", "int8"):
            message = (
                "QOperator with int8 activations is slow on x86, often several times slower than float. "
                "For x86, use `activations: uint8`."
            )
            found.append((("format",), message))
        return found

    def jobs(self, name: str, model: Model, make: JobMaker) -> list[JobSpec]:
        artifact = [f"artifacts/{name}"]
        return [
            make(
                "quantize",
                [Step("stages.targets.quantize.build")],
                artifact,
                self.settings(),
                preprocess=True,
                task=bool(self.reach),
            ),
            make(
                "evaluate",
                [Step("stages.targets.quantize.evaluate")],
                scored_outputs(name),
                {},
                preprocess=True,
                task=True,
            ),
            make("benchmark", [Step("stages.targets.quantize.benchmark")], [f"metrics/{name}.speed.json"], {}),
        ]
