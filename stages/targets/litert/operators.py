"""Lowers the operators that work element by element, that only move data, or that work along whole axes.

Each runs in whichever order of axes its largest operand has.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import (
    attribute,
    constant,
    dtype,
    integers,
    kind,
    operand,
    operands,
    reduced_axes,
    scalar,
    shape,
    source,
)
from stages.targets.litert.program import FLOAT, INT32, Tensor
from stages.targets.litert.views import CHANNELS_LAST, INDICES_IN_RANGE, Lowering, Rule, View, permuted, working_type

CODES = {
    "Abs": "ABS", "Add": "ADD", "And": "LOGICAL_AND", "Ceil": "CEIL", "Cos": "COS", "Div": "DIV", "Elu": "ELU",
    "Equal": "EQUAL", "Exp": "EXP", "Floor": "FLOOR", "Greater": "GREATER", "GreaterOrEqual": "GREATER_EQUAL",
    "HardSwish": "HARD_SWISH", "Less": "LESS", "LessOrEqual": "LESS_EQUAL", "Log": "LOG", "Max": "MAXIMUM",
    "Min": "MINIMUM", "Mul": "MUL", "Not": "LOGICAL_NOT", "Or": "LOGICAL_OR", "Pow": "POW", "PRelu": "PRELU",
    "Relu": "RELU", "Round": "ROUND", "Sigmoid": "LOGISTIC", "Sign": "SIGN", "Sin": "SIN", "Sqrt": "SQRT",
    "Sub": "SUB", "Tanh": "TANH", "Where": "SELECT_V2", "Xor": "NOT_EQUAL",
}  # fmt: skip
_CLIPS: dict[tuple[float, float], str] = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}
REDUCTION_CODES = {
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
    "ReduceSum": "SUM",
}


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
    if code == "PRELU":
        tensors[1] = _without_leading_ones(tensors[1])
    if code in ("ADD", "SUB", "MUL", "DIV"):
        options["fusedActivationFunction"] = "NONE"
    return View(
        lowering.add(code, tensors, permuted(shape(result), axes), working_type(dtype(result)), **options), axes
    )


def _without_leading_ones(tensor: Tensor) -> Tensor:
    """Delegates expect a slope for each channel as a vector."""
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


def transpose(node: ir.Node, lowering: Lowering) -> View:
    view = lowering.view(node.inputs[0])
    order = attribute(node, "perm") or list(range(len(view.axes)))[::-1]
    return View(view.tensor, tuple(order.index(axis) for axis in view.axes))


def reshape(node: ir.Node, lowering: Lowering) -> View:
    """Each run of axes that is split or merged stays where it lies, so the channels of a map stay last."""
    view, result = lowering.view(node.inputs[0]), shape(node.outputs[0])
    runs = sorted(_matching_runs(view.shape, result), key=lambda run: min(map(view.place, run[0])))
    before, after = ([axis for run in runs for axis in run[side]] for side in (0, 1))
    tensor = view.tensor if view.is_stored_as(before) else lowering.arranged(view, _with_units(before, view.shape))
    axes = _with_units(after, result)
    return View(lowering.reshaped(tensor, permuted(result, axes)), axes)


def _matching_runs(first: Sequence[int], second: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold as many values in one shape as in the other, without axes of length 1."""
    left, right = ([axis for axis, length in enumerate(dims) if length != 1] for dims in (first, second))
    runs = []
    while left:
        run = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(permuted(first, run[0])) - math.prod(permuted(second, run[1])):
            if excess > 0:
                run[1].append(right.pop(0))
            else:
                run[0].append(left.pop(0))
        runs.append(run)
    return runs


def _with_units(axes: list[int], dims: Sequence[int]) -> tuple[int, ...]:
    """Puts each axis of length 1 back, after the axis that it follows in ONNX."""
    order = list(axes)
    for axis, length in enumerate(dims):
        if length == 1:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(order)


def concat(node: ir.Node, lowering: Lowering) -> View:
    result = shape(node.outputs[0])
    tensors, axes = aligned([lowering.view(value) for value in operands(node)], len(result), lowering)
    place = axes.index(attribute(node, "axis") % len(result))
    return View(lowering.add("CONCATENATION", tensors, permuted(result, axes), axis=place), axes)


def slice_(node: ir.Node, lowering: Lowering) -> View:
    view, starts, result = lowering.view(node.inputs[0]), integers(node, 1), shape(node.outputs[0])
    axes, steps = integers(node, 3, range(len(starts))), integers(node, 4, [1] * len(starts))
    begin, strides = [0] * len(result), [1] * len(result)
    for axis, start, step in zip(axes, starts, steps, strict=True):
        length = view.shape[axis]
        begin[axis] = min(max(start + length if start < 0 else start, 0), length - 1)
        strides[axis] = step if result[axis] > 1 else 1
    return _sliced(view, begin, result, strides, lowering)


def _sliced(view: View, begin: list[int], lengths: list[int], strides: list[int], lowering: Lowering) -> View:
    starts, sizes, steps = (np.array(permuted(each, view.axes)) for each in (begin, lengths, strides))
    if (steps == 1).all():
        whole = tuple(sizes) == view.tensor.shape
        return view if whole else View(lowering.add("SLICE", [view.tensor, starts, sizes], sizes.tolist()), view.axes)
    if ((steps == 1) | ((sizes * steps == view.tensor.shape) & (starts < steps))).all():
        return View(_every_nth(view.tensor, starts, sizes, steps, lowering), view.axes)
    stops = starts + (sizes - 1) * steps + np.sign(steps)
    # A stop of -1 would count from the end.
    mask = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)
    return View(
        lowering.add("STRIDED_SLICE", [view.tensor, starts, stops, steps], sizes.tolist(), endMask=mask), view.axes
    )


def _every_nth(tensor: Tensor, starts: np.ndarray, sizes: np.ndarray, steps: np.ndarray, lowering: Lowering) -> Tensor:
    """XNNPACK has no STRIDED_SLICE. So each stride's worth becomes a row, of which a plain SLICE takes a part."""
    for axis, (start, size, step) in enumerate(zip(starts.tolist(), sizes.tolist(), steps.tolist(), strict=True)):
        before, after = tensor.shape[:axis], tensor.shape[axis + 1 :]
        if size != tensor.shape[axis]:
            count, inner = math.prod(before) * (size if step > 1 else 1), math.prod(after)
            rows = lowering.reshaped(tensor, (count, math.prod(tensor.shape) // count))
            kept = [count, inner * (1 if step > 1 else size)]
            part = lowering.add("SLICE", [rows, np.array([0, start * inner]), np.array(kept)], kept)
            tensor = lowering.reshaped(part, (*before, size, *after))
    return tensor


def split(node: ir.Node, lowering: Lowering) -> list[View]:
    view, axis = lowering.view(node.inputs[0]), attribute(node, "axis", 0)
    begin, parts = [0] * len(view.axes), []
    for value in node.outputs:
        lowering.result = value.name or ""
        parts.append(_sliced(view, begin, shape(value), [1] * len(begin), lowering))
        begin[axis] += shape(value)[axis]
    return parts


def pad(node: ir.Node, lowering: Lowering) -> View:
    view = lowering.view(node.inputs[0])
    widths = np.array(integers(node, 1)).reshape(2, -1).T[list(view.axes)]
    if attribute(node, "mode", "constant") == "reflect":
        grown = view.tensor.shape + widths.sum(axis=1)
        return View(lowering.add("MIRROR_PAD", [view.tensor, widths], grown, mode="REFLECT"), view.axes)
    return View(padded(view.tensor, widths, scalar(operand(node, 2)) or 0.0, lowering), view.axes)


def padded(tensor: Tensor, widths: np.ndarray, fill: float, lowering: Lowering) -> Tensor:
    grown = tensor.shape + widths.sum(axis=1)
    if fill:
        return lowering.add("PADV2", [tensor, widths, np.array(fill, FLOAT)], grown)
    return lowering.add("PAD", [tensor, widths], grown)


def tile(node: ir.Node, lowering: Lowering) -> View:
    view = lowering.view(node.inputs[0])
    repeats, result = permuted(integers(node, 1), view.axes), permuted(shape(node.outputs[0]), view.axes)
    return (
        view if result == view.tensor.shape else View(lowering.add("TILE", [view.tensor, repeats], result), view.axes)
    )


def gather(node: ir.Node, lowering: Lowering) -> View:
    view, indices = lowering.view(node.inputs[0]), lowering.arranged(lowering.view(node.inputs[1]))
    axis = attribute(node, "axis", 0) % len(view.axes)
    is_ranked = kind(source(node, 1).producer()) == "TopK" and source(node, 1).index() == 1
    if constant(source(node, 1)) is None and not (INDICES_IN_RANGE.of(node) or is_ranked):
        # LiteRT takes no negative index.
        indices = lowering.add("FLOOR_MOD", [indices, np.array(view.shape[axis])])
    if len(indices.shape) != 1:
        return View.plain(lowering.add("GATHER", [lowering.arranged(view), indices], shape(node.outputs[0]), axis=axis))
    result = permuted(shape(node.outputs[0]), view.axes)
    return View(lowering.add("GATHER", [view.tensor, indices], result, axis=view.place(axis)), view.axes)


def depth_to_space(node: ir.Node, lowering: Lowering) -> View:
    x, block = lowering.arranged(lowering.view(node.inputs[0]), CHANNELS_LAST), attribute(node, "blocksize")
    batch, height, width, channels = *x.shape[:3], x.shape[3] // block**2
    result = batch, height * block, width * block, channels
    if attribute(node, "mode", "DCR") == "DCR" or channels == 1:
        return View(lowering.add("DEPTH_TO_SPACE", [x], result, blockSize=block), CHANNELS_LAST)
    blocks = View.plain(lowering.reshaped(x, (batch * height, width, channels, block, block)))
    return View(lowering.reshaped(lowering.arranged(blocks, (0, 3, 1, 4, 2)), result), CHANNELS_LAST)


def space_to_depth(node: ir.Node, lowering: Lowering) -> View:
    x = lowering.arranged(lowering.view(node.inputs[0]), CHANNELS_LAST)
    result = permuted(shape(node.outputs[0]), CHANNELS_LAST)
    return View(lowering.add("SPACE_TO_DEPTH", [x], result, blockSize=attribute(node, "blocksize")), CHANNELS_LAST)


def _without(view: View, dropped: list[int]) -> tuple[int, ...]:
    """The order of the axes that are left, numbered again."""
    left = [axis for axis in view.axes if axis not in dropped]
    return tuple(sorted(left).index(axis) for axis in left)


def reduction(node: ir.Node, lowering: Lowering) -> View:
    view, reduced, keep = lowering.view(node.inputs[0]), reduced_axes(node), bool(attribute(node, "keepdims", 1))
    axes = view.axes if keep else _without(view, reduced)
    inputs = view.tensor, sorted(map(view.place, reduced))
    return View(
        lowering.add(REDUCTION_CODES[node.op_type], inputs, permuted(shape(node.outputs[0]), axes), keepDims=keep), axes
    )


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
    **dict.fromkeys(CODES, plain),
    "Atan": atan,
    "Cast": cast,
    "Clip": clip,
    "Gelu": gelu,
    "LeakyRelu": leaky_relu,
    "Concat": concat,
    "DepthToSpace": depth_to_space,
    "Gather": gather,
    "Pad": pad,
    "Reshape": reshape,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Tile": tile,
    "Transpose": transpose,
    **dict.fromkeys(REDUCTION_CODES, reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), arg_extremum),
    "CumSum": cumulative_sum,
    "Softmax": softmax,
    "TopK": top_k,
}
