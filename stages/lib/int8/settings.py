"""The keys of a quantization recipe, which the targets that build one share."""

from typing import Annotated, Literal

from stages.lib.declare.settings import Expecting, Limits, Section
from stages.lib.declare.target import DEFAULT_LOSS_BUDGET, LossBudget


class RecipeSettings(Section):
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
    symmetric: bool = False
    """Every zero point is 0, as TensorRT needs. Activations are then int8, whatever `activations` says."""
    op_types: Annotated[list[str], Limits(min_length=1)] | None = None
    """Quantize only these operators."""
    keep_float: Annotated[Literal["auto"] | list[str], Expecting("`auto`, or a list of node names or globs")] = "auto"
    """Nodes that stay float. `auto` is edgekiln's recipe, and `[auto, NAME]` adds to it. A list of names and globs
    alone goes to ONNX Runtime's quantizer, and `[]` keeps none."""
    loss_budget: LossBudget = DEFAULT_LOSS_BUDGET
    """The percent of its score that edgekiln's recipe may expect to lose. A larger one keeps less in float."""
    reach: Annotated[dict[str, float], Limits(min_length=1)] | None = None
    """Keep as little in float as reaches these figures, such as `{agreement: 95}`. Any metric that needs no labels."""

    @property
    def automatic(self) -> bool:
        """Whether edgekiln's own recipe builds it: `keep_float` is, or lists, `auto`."""
        return self.keep_float == "auto" or "auto" in self.keep_float

    @property
    def activation_type(self) -> str:
        return "int8" if self.symmetric else self.activations
