"""Operators that only move data."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import attribute, constant, integers, operand, operands, scalar, shape, source
from stages.targets.litert.lowering.elementwise import aligned
from stages.targets.litert.lowering.views import CHANNELS_LAST, INDICES_IN_RANGE, Lowering, Rule, View, permuted
from stages.targets.litert.program import FLOAT, Tensor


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
    stops = starts + (sizes - 1) * steps + np.sign(steps)
    # A stop of -1 would count from the end.
    mask = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)
    return View(
        lowering.add("STRIDED_SLICE", [view.tensor, starts, stops, steps], sizes.tolist(), endMask=mask), view.axes
    )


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
    if constant(source(node, 1)) is None and not INDICES_IN_RANGE.of(node):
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


RULES: dict[str, Rule] = {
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
}
