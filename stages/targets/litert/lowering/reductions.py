"""Operators that work along whole axes."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import attribute, integers, reduced_axes, shape
from stages.targets.litert.lowering.views import Lowering, Rule, View, permuted
from stages.targets.litert.program import INT32, Tensor

CODES = {
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
    "ReduceSum": "SUM",
}


def _without(view: View, dropped: list[int]) -> tuple[int, ...]:
    """The order of the axes that are left, numbered again."""
    left = [axis for axis in view.axes if axis not in dropped]
    return tuple(sorted(left).index(axis) for axis in left)


def reduction(node: ir.Node, lowering: Lowering) -> View:
    view, reduced, keep = lowering.view(node.inputs[0]), reduced_axes(node), bool(attribute(node, "keepdims", 1))
    axes = view.axes if keep else _without(view, reduced)
    inputs = view.tensor, sorted(map(view.place, reduced))
    return View(lowering.add(CODES[node.op_type], inputs, permuted(shape(node.outputs[0]), axes), keepDims=keep), axes)


def arg_extremum(node: ir.Node, lowering: Lowering) -> View:
    view, result = lowering.view(node.inputs[0]), shape(node.outputs[0])
    axis = attribute(node, "axis", 0) % len(view.axes)
    place, code = view.place(axis), "ARG_MAX" if node.op_type == "ArgMax" else "ARG_MIN"
    dims = view.tensor.shape[:place] + view.tensor.shape[place + 1 :]
    found = lowering.add(code, [view.tensor, np.array(place)], dims, INT32, outputType="INT32")
    axes = view.axes if attribute(node, "keepdims", 1) else _without(view, [axis])
    return View(lowering.reshaped(found, permuted(result, axes)), axes)


def softmax(node: ir.Node, lowering: Lowering) -> View:
    view = lowering.with_last(lowering.view(node.inputs[0]), attribute(node, "axis", -1))
    return View(lowering.add("SOFTMAX", [view.tensor], beta=1.0), view.axes)


def top_k(node: ir.Node, lowering: Lowering) -> list[View]:
    view = lowering.with_last(lowering.view(node.inputs[0]), attribute(node, "axis", -1))
    result = permuted(shape(node.outputs[0]), view.axes)
    values, indices = lowering.add("TOPK_V2", [view.tensor, np.array(result[-1])], result), Tensor(result, INT32)
    lowering.program.operators[-1].outputs.append(indices)
    return [View(values, view.axes), View(indices, view.axes)]


def cumulative_sum(node: ir.Node, lowering: Lowering) -> View:
    view = lowering.view(node.inputs[0])
    options = {name: bool(attribute(node, name, 0)) for name in ("exclusive", "reverse")}
    place = np.array(view.place(integers(node, 1)[0]))
    return View(lowering.add("CUMSUM", [view.tensor, place], None, None, **options), view.axes)


RULES: dict[str, Rule] = {
    **dict.fromkeys(CODES, reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), arg_extremum),
    "CumSum": cumulative_sum,
    "Softmax": softmax,
    "TopK": top_k,
}
