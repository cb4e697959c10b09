"""Operators that read at computed places, each as one Gather from a flat table."""

import functools
import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, constant, kind, operands, shape, source
from stages.lib.rewrite import layout
from stages.lib.rewrite.passes import Rule
from stages.targets.litert.lowering.views import INDICES_IN_RANGE


def _take(table: ir.Value, rows: ir.Value, build: Builder) -> ir.Value:
    result = build("Gather", table, rows, axis=0)
    INDICES_IN_RANGE.set(build.added[-1], True)
    return result


def _from_the_start(indices: ir.Value, lengths: np.ndarray, build: Builder) -> ir.Value:
    """A negative index counts from the end."""
    if (known := constant(indices)) is not None:
        return build.constant(known.astype(np.int64) % lengths)
    first = indices
    while (node := first.producer()) is not None and kind(node) in ("Reshape", "Tile", "Transpose"):
        first = source(node)
    indices = build.cast(indices, np.int64)
    if node is not None and kind(node) in ("TopK", "ArgMax", "ArgMin") and first is node.outputs[-1]:
        return indices
    return build("Where", build("Less", indices, np.array(0)), build("Add", indices, lengths), indices)


def gather(node: ir.Node, build: Builder) -> ir.Value | None:
    """Neighbouring constant indices are a Slice, which more delegates run."""
    x, indices, axis = source(node), constant(node.inputs[1]), attribute(node, "axis", 0)
    if indices is not None and indices.size:
        places = indices.ravel() % shape(x)[axis]
        if (np.diff(places) == 1).all():
            return build.reshape(build.slice(x, axis, int(places[0]), int(places[-1]) + 1), shape(node.outputs[0]))
    return layout.gather(node, build)


def gather_elements(node: ir.Node, build: Builder) -> ir.Value:
    x, indices = operands(node)
    dims = shape(x)
    axis = attribute(node, "axis", 0) % len(dims)
    places = np.indices(shape(indices))
    places[axis] = 0
    steps = build("Mul", _from_the_start(indices, np.array(dims[axis]), build), np.array(math.prod(dims[axis + 1 :])))
    rows = build("Add", steps, np.ravel_multi_index(tuple(places), dims).astype(np.int64))
    return _take(build.reshape(x, [math.prod(dims)]), rows, build)


def gather_nd(node: ir.Node, build: Builder) -> ir.Value:
    x, indices = operands(node)
    dims, batch_axes, depth = shape(x), attribute(node, "batch_dims", 0), shape(indices)[-1]
    batch, indexed = math.prod(dims[:batch_axes]), dims[batch_axes : batch_axes + depth]
    places = _from_the_start(indices, np.array(indexed), build)
    places = build.reshape(places, [batch, math.prod(shape(indices)[batch_axes:-1]), depth])
    strides = np.array([math.prod(indexed[axis + 1 :]) for axis in range(depth)])
    rows = build.reduce("ReduceSum", build("Mul", places, strides), [2], keepdims=0)
    rows = build("Add", rows, np.arange(batch)[:, None] * math.prod(indexed))
    table = build.reshape(x, [batch * math.prod(indexed), math.prod(dims[batch_axes + depth :])])
    return build.reshape(_take(table, rows, build), shape(node.outputs[0]))


def grid_sample(node: ir.Node, build: Builder) -> ir.Value | None:
    """The image gets a border of zeros, one pixel wide before and two after, so that every corner lies inside it."""
    x, grid = operands(node)
    mode = attribute(node, "mode", "linear")
    if len(shape(x)) != 4 or "cubic" in mode:
        return None
    (batch, channels, height, width), (_, rows, columns, _) = shape(x), shape(grid)
    bordered = build.transpose(build("Pad", x, [0, 0, 1, 1, 0, 0, 2, 2]), [0, 2, 3, 1])
    pitch, plane = width + 3, (height + 3) * (width + 3)
    table = build.reshape(bordered, [batch * plane, channels])

    points = _pixel_positions(node, build.reshape(grid, [batch, rows * columns, 2]), (width, height), build)
    corner = build("Round" if mode == "nearest" else "Floor", points)
    first = build.reduce("ReduceSum", build("Mul", corner, np.array([1, pitch], np.float32)), [2])
    around = [0] if mode == "nearest" else [0, 1, pitch, pitch + 1]
    offsets = np.arange(batch).reshape(-1, 1, 1) * plane + pitch + 1 + around
    # Not marked as in range: a NaN in the grid gives any index.
    result = build("Gather", table, build("Add", build.cast(first, np.int64), offsets), axis=0)
    if mode != "nearest":
        fractions = build("Sub", points, corner)
        across, down = (
            build("Abs", build("Sub", build.slice(fractions, 2, axis, axis + 1), np.array(ends, np.float32)))
            for axis, ends in enumerate(([1, 0, 1, 0], [1, 1, 0, 0]))
        )
        weights = build.reshape(build("Mul", across, down), [batch, rows * columns, 4, 1])
        result = build.reduce("ReduceSum", build("Mul", result, weights), [2])
    return build.transpose(build.reshape(result, [batch, rows, columns, channels]), [0, 3, 1, 2])


def _pixel_positions(node: ir.Node, grid: ir.Value, size: tuple[int, int], build: Builder) -> ir.Value:
    """Brought within the image, or with `padding_mode: zeros` to at most one pixel outside it."""
    sizes, padding = np.array(size, np.float32), attribute(node, "padding_mode", "zeros")
    aligned = attribute(node, "align_corners", 0)
    if padding == "reflection":
        shifted = build("Add", grid, 1.0)
        folded = build("Sub", shifted, build("Mul", build("Round", build("Mul", shifted, 0.25)), 4.0))
        grid = build("Sub", build("Abs", folded), 1.0)
    points = build("Add", build("Mul", grid, (sizes - aligned) / 2), (sizes - 1) / 2)
    outside = float(padding == "zeros")
    return build("Min", build("Max", points, -outside), sizes - 1 + outside)


def space_to_depth(node: ir.Node, build: Builder) -> ir.Value | None:
    return layout.space_to_depth(node, build) if attribute(node, "mode") == "CRD" else None


RULES: dict[str, Rule] = {
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "GridSample": grid_sample,
    "Pad": functools.partial(layout.pad, kept_modes=("reflect",)),
    "SpaceToDepth": space_to_depth,
}
