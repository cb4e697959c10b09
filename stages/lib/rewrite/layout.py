"""Operators that only move data: each is brought to one plain form, with its shapes written out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, constant, dtype, has_constants, integers, operand, operands, shape, source
from stages.lib.rewrite.passes import Rule


def identity(node: ir.Node, build: Builder) -> ir.Value | None:
    training = constant(operand(node, 2))
    return None if len(node.outputs) > 1 or training else source(node)


def reshape(node: ir.Node, build: Builder) -> ir.Value | None:
    """One Reshape with every length given, so that 0, -1 and `allowzero` no longer matter."""
    x, dims = source(node), shape(node.outputs[0])
    producer = x.producer()
    needless = shape(x) == dims or (producer is not None and producer.op_type == "Reshape")
    if 0 in dims or (node.op_type == "Reshape" and integers(node, 1, [-1]) == dims and not needless):
        return None
    return build.reshape(x, dims)


def concat(node: ir.Node, build: Builder) -> ir.Value | None:
    """Leaves out empty tensors."""
    values = [value for value in operands(node) if 0 not in shape(value)]
    if len(values) == 1:
        return values[0]
    return build("Concat", *values, axis=attribute(node, "axis")) if 0 < len(values) < len(node.inputs) else None


def split(node: ir.Node, build: Builder) -> Sequence[ir.Value] | None:
    """Under `num_outputs` the last part may be shorter."""
    x, axis = source(node), attribute(node, "axis", 0)
    if len(node.outputs) == 1:
        return [x]
    if constant(operand(node, 1)) is not None:
        return None
    return build.several(len(node.outputs), "Split", x, [shape(part)[axis] for part in node.outputs], axis=axis)


def expand(node: ir.Node, build: Builder) -> ir.Value:
    """A Tile, where a converter would multiply by a stored tensor of ones as large as the result."""
    x, dims = source(node), shape(node.outputs[0])
    aligned = [1] * (len(dims) - len(shape(x))) + shape(x)
    repeats = [after // max(before, 1) for before, after in zip(aligned, dims, strict=True)]
    x = build.reshape(x, aligned)
    return x if aligned == dims else build("Tile", x, repeats)


def gather(node: ir.Node, build: Builder) -> ir.Value | None:
    """Makes negative constant indices positive."""
    x, indices, axis = source(node), constant(source(node, 1)), attribute(node, "axis", 0)
    if indices is None or indices.min(initial=0) >= 0:
        return None
    return build(node.op_type, x, np.asarray(indices % shape(x)[axis]), axis=axis)


def pad(node: ir.Node, build: Builder, kept_modes: Sequence[str] = ("constant", "reflect", "edge")) -> ir.Value | None:
    """Leaves a Pad of floats that does not crop, in `kept_modes`. Only a constant may pad before the last two axes."""
    if not has_constants(node):
        return None
    x, mode, fill = source(node), attribute(node, "mode", "constant"), constant(operand(node, 2))
    rank, amounts = len(shape(x)), integers(node, 1)
    axes = [axis % rank for axis in integers(node, 3, range(rank))]
    widths = {axis: (amounts[index], amounts[index + len(axes)]) for index, axis in enumerate(axes)}
    widths = {axis: width for axis, width in widths.items() if any(width)}
    native = mode in kept_modes and (mode == "constant" or (rank >= 3 and all(axis >= rank - 2 for axis in widths)))
    if widths and native and dtype(x).kind == "f" and min(amounts) >= 0 and operand(node, 3) is None:
        return None
    for axis, (before, after) in widths.items():
        x = build.slice(x, axis, max(-before, 0), shape(x)[axis] - max(-after, 0))
    widths = {
        axis: (max(before, 0), max(after, 0)) for axis, (before, after) in widths.items() if max(before, after) > 0
    }
    if widths and native and dtype(x).kind == "f":
        full = [widths.get(axis, (0, 0))[end] for end in (0, 1) for axis in range(rank)]
        return build("Pad", x, full, *([] if fill is None else [fill]), mode=mode)
    for axis, width in widths.items():
        x = _pad_axis(x, axis, width, mode, 0 if fill is None else fill.item(), build)
    return x


def _pad_axis(x: ir.Value, axis: int, width: tuple[int, int], mode: Any, fill: float, build: Builder) -> ir.Value:
    dims = shape(x)
    if mode != "constant":
        return build("Gather", x, np.pad(np.arange(dims[axis]), width, mode), axis=axis)
    before, after = (np.full([*dims[:axis], length, *dims[axis + 1 :]], fill, dtype(x)) for length in width)
    return build("Concat", before, x, after, axis=axis)


def space_to_depth(node: ir.Node, build: Builder) -> ir.Value:
    x, block = source(node), attribute(node, "blocksize")
    batch, channels, height, width = shape(x)
    blocks = build.reshape(x, [batch, channels, height // block, block, width // block, block])
    order = [0, 1, 3, 5, 2, 4] if attribute(node, "mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return build.reshape(build.transpose(blocks, order), shape(node.outputs[0]))


def triangle(node: ir.Node, build: Builder) -> ir.Value | None:
    if not has_constants(node):
        return None
    x, keep = source(node), np.triu if attribute(node, "upper", 1) else np.tril
    return build("Where", keep(np.ones(shape(x)[-2:], bool), integers(node, 1, [0])[0]), x, np.zeros((), dtype(x)))


def one_hot(node: ir.Node, build: Builder) -> ir.Value | None:
    if (values := constant(source(node, 2))) is None:
        return None
    dims = shape(node.outputs[0])
    axis = attribute(node, "axis", -1) % len(dims)
    indices = build.reshape(build.cast(source(node), np.int64), [*dims[:axis], 1, *dims[axis + 1 :]])
    classes = np.arange(dims[axis]).reshape([-1] + [1] * (len(dims) - axis - 1))
    chosen = build("Or", build("Equal", indices, classes), build("Equal", indices, classes - dims[axis]))
    return build("Where", chosen, np.asarray(values[1]), np.asarray(values[0]))


def scatter(node: ir.Node, build: Builder) -> ir.Value | None:
    """At constant places, which is how PyTorch exports `x[..., 0:2] = y`."""
    data, indices, updates = operands(node)
    if (places := constant(indices)) is None or attribute(node, "reduction", "none") != "none":
        return None
    if not places.size:
        return data
    dims, depth = shape(data), places.shape[-1]
    places = places.reshape(-1, depth) % dims[:depth]
    corner, lengths = places[0], places[-1] - places[0] + 1
    is_box = lengths.min() > 0 and lengths.prod() == len(places)
    if is_box and np.array_equal(places - corner, np.indices(lengths).reshape(depth, -1).T):
        return _pasted(data, build.reshape(updates, [*lengths.tolist(), *dims[depth:]]), corner.tolist(), build)
    count, width = math.prod(dims[:depth]), math.prod(dims[depth:])
    rows = np.arange(count)
    rows[np.ravel_multi_index(tuple(places.T), dims[:depth])] = count + np.arange(len(places))
    both = build("Concat", build.reshape(data, [count, width]), build.reshape(updates, [len(places), width]), axis=0)
    return build.reshape(build("Gather", both, rows, axis=0), dims)


def _pasted(data: ir.Value, box: ir.Value, corner: Sequence[int], build: Builder, axis: int = 0) -> ir.Value:
    if axis == len(corner):
        return box
    start, stop, length = corner[axis], corner[axis] + shape(box)[axis], shape(data)[axis]
    middle = _pasted(build.slice(data, axis, start, stop), box, corner, build, axis + 1)
    before = [build.slice(data, axis, 0, start)] if start else []
    after = [build.slice(data, axis, stop, length)] if stop < length else []
    return build("Concat", *before, middle, *after, axis=axis)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "Dropout"), identity),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), reshape),
    **dict.fromkeys(("Gather", "GatherElements"), gather),
    "Concat": concat,
    "Expand": expand,
    "OneHot": one_hot,
    "Pad": pad,
    "ScatterND": scatter,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Trilu": triangle,
}
