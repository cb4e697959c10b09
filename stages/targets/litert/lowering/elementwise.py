"""Operators that work element by element, in whichever order of axes their largest operand has."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import attribute, dtype, operand, operands, scalar, shape
from stages.targets.litert.lowering.views import CHANNELS_LAST, Lowering, Rule, View, permuted, working_type
from stages.targets.litert.program import FLOAT, Tensor

CODES = {
    "Abs": "ABS", "Add": "ADD", "And": "LOGICAL_AND", "Ceil": "CEIL", "Cos": "COS", "Div": "DIV", "Elu": "ELU",
    "Equal": "EQUAL", "Exp": "EXP", "Floor": "FLOOR", "Greater": "GREATER", "GreaterOrEqual": "GREATER_EQUAL",
    "HardSwish": "HARD_SWISH", "Less": "LESS", "LessOrEqual": "LESS_EQUAL", "Log": "LOG", "Max": "MAXIMUM",
    "Min": "MINIMUM", "Mul": "MUL", "Not": "LOGICAL_NOT", "Or": "LOGICAL_OR", "Pow": "POW", "PRelu": "PRELU",
    "Relu": "RELU", "Round": "ROUND", "Sigmoid": "LOGISTIC", "Sign": "SIGN", "Sin": "SIN", "Sqrt": "SQRT",
    "Sub": "SUB", "Tanh": "TANH", "Where": "SELECT_V2", "Xor": "NOT_EQUAL",
}  # fmt: skip
_CLIPS: dict[tuple[float, float], str] = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


def aligned(views: Sequence[View], rank: int, lowering: Lowering) -> tuple[list[Tensor], tuple[int, ...]]:
    """The operands in one order of axes: the one that leaves the most values where they are."""
    views = [_with_rank(view, rank, lowering) for view in views]

    def values_in_place(axes: tuple[int, ...]) -> tuple[int, bool]:
        staying = (view for view in views if view.tensor.data is None and view.is_stored_as(axes))
        return sum(math.prod(view.shape) for view in staying), axes == CHANNELS_LAST

    axes = max((view.axes for view in views), key=values_in_place)
    return [lowering.arranged(view, axes) for view in views], axes


def _with_rank(view: View, rank: int, lowering: Lowering) -> View:
    extra = rank - len(view.axes)
    tensor = lowering.reshaped(view.tensor, (1,) * extra + view.tensor.shape)
    return View(tensor, (*range(extra), *(axis + extra for axis in view.axes)))


def _apply(code: str, views: Sequence[View], result: ir.Value, lowering: Lowering, **options: Any) -> View:
    tensors, axes = aligned(views, len(shape(result)), lowering)
    if any(tensor.data is None for tensor in tensors):
        tensors = [_without_leading_ones(tensor) for tensor in tensors]
    if code in ("ADD", "SUB", "MUL", "DIV"):
        options["fusedActivationFunction"] = "NONE"
    return View(
        lowering.add(code, tensors, permuted(shape(result), axes), working_type(dtype(result)), **options), axes
    )


def _without_leading_ones(tensor: Tensor) -> Tensor:
    """Delegates expect a constant for each channel as a vector."""
    if tensor.data is None:
        return tensor
    start = next((axis for axis, length in enumerate(tensor.shape) if length != 1), len(tensor.shape))
    return Tensor.constant(tensor.data.reshape(tensor.shape[start:]))


def plain(node: ir.Node, lowering: Lowering) -> View:
    return _apply(CODES[node.op_type], [lowering.view(value) for value in operands(node)], node.outputs[0], lowering)


def activation(code: str, x: ir.Value | None, lowering: Lowering, **options: Any) -> View:
    view = lowering.view(x)
    return View(lowering.add(code, [view.tensor], **options), view.axes)


def leaky_relu(node: ir.Node, lowering: Lowering) -> View:
    return activation("LEAKY_RELU", node.inputs[0], lowering, alpha=attribute(node, "alpha", 0.01))


def gelu(node: ir.Node, lowering: Lowering) -> View:
    return activation("GELU", node.inputs[0], lowering, approximate=attribute(node, "approximate") == "tanh")


def atan(node: ir.Node, lowering: Lowering) -> View:
    """ATAN2 does not broadcast."""
    view = lowering.view(node.inputs[0])
    return View(lowering.add("ATAN2", [view.tensor, np.ones(view.tensor.shape, FLOAT)]), view.axes)


def clip(node: ir.Node, lowering: Lowering) -> View:
    low, high = _bound(node, 1, -math.inf), _bound(node, 2, math.inf)
    if (low, high) in _CLIPS:
        return activation(_CLIPS[low, high], node.inputs[0], lowering)
    view = lowering.view(node.inputs[0])
    for code, bound in (("MAXIMUM", low), ("MINIMUM", high)):
        if math.isfinite(bound):
            view = View(lowering.add(code, [view.tensor, np.array(bound, FLOAT)]), view.axes)
    return view


def _bound(node: ir.Node, index: int, default: float) -> float:
    bound = scalar(operand(node, index))
    return default if bound is None or abs(bound) >= np.finfo(FLOAT).max else bound


def cast(node: ir.Node, lowering: Lowering) -> View:
    view, wanted = lowering.view(node.inputs[0]), working_type(dtype(node.outputs[0]))
    return view if view.tensor.dtype == wanted else View(lowering.add("CAST", [view.tensor], dtype=wanted), view.axes)


RULES: dict[str, Rule] = {
    **dict.fromkeys(CODES, plain),
    "Atan": atan,
    "Cast": cast,
    "Clip": clip,
    "Gelu": gelu,
    "LeakyRelu": leaky_relu,
}
