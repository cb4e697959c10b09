"""ScatterND at constant places, which is how PyTorch exports `x[..., 0:2] = y`."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.nodes import attribute, constant, operands, shape


def scatter(node: ir.Node, build: Builder) -> ir.Value | None:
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


PATCHES: dict[str, Patch] = {"ScatterND": scatter}
