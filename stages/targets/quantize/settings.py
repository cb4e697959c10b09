"""The `quantize` section."""

from typing import Annotated, Literal

from stages.lib.core.settings import Expecting, KeyProblem, Limits
from stages.lib.core.target_settings import TargetSettings
from stages.lib.core.values import DataPath


class QuantizeSettings(TargetSettings):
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
    op_types: Annotated[list[str], Limits(min_length=1)] | None = None
    """Quantize only these operators."""
    keep_float: Annotated[Literal["auto"] | list[str], Expecting("`auto`, or a list of node names or globs")] = "auto"
    """Nodes that stay float. `auto` is edgekiln's recipe, and `[auto, NAME]` adds to it. A list of names and globs
    alone goes to ONNX Runtime's quantizer, and `[]` keeps none."""
    reach: Annotated[dict[str, float], Limits(min_length=1)] | None = None
    """Keep as little in float as reaches these figures, such as `{agreement: 95}`. Any metric that needs no labels."""
    from_: DataPath | None = None
    """Score and time an ONNX file made elsewhere, in place of building one."""

    def validate(self) -> None:
        if self.is_static and (self.activations, self.weights) == ("int8", "uint8"):
            raise KeyProblem("weights", "ONNX Runtime has no kernels for uint8 weights with int8 activations.")
        if self.reach and not self.is_static:
            raise KeyProblem("reach", "this needs `mode: static`, and no `from`.")
        if self.reach and self.keep_float != "auto" and "auto" not in self.keep_float:
            raise KeyProblem("reach", "this chooses what stays float, so add `auto` to the list in `keep_float`.")

    @property
    def is_static(self) -> bool:
        """Whether edgekiln builds static INT8, which calibrates."""
        return self.mode == "static" and not self.from_
