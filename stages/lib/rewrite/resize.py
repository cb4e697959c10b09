"""Resize, whatever its attributes.

Every mode is a linear map along each axis, so ONNX Runtime is asked for that map. A target uses its own operator where
that has the same map. Any other becomes a gather or a matrix product.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, constant, integers, operand, shape, source
from stages.lib.graph.one_node import run_node

# ONNX Runtime works out positions in float32.
SAME_WEIGHT = 2e-4


def apply_maps(maps: dict[int, np.ndarray], x: ir.Value, build: Builder) -> ir.Value:
    for axis, weights in maps.items():
        if (weights.max(axis=1) == 1).all() and np.count_nonzero(weights) == len(weights):
            x = build("Gather", x, weights.argmax(axis=1).astype(np.int64), axis=axis)
        else:
            order = [*range(len(shape(x)))]
            order[axis], order[-1] = order[-1], order[axis]
            x = build.transpose(build("MatMul", build.transpose(x, order), weights.T), order)
    return x


def axis_maps(node: ir.Node) -> dict[int, np.ndarray]:
    """For each axis that changes, the weight of each input position (column) in each output position (row)."""
    sides = shape(source(node))
    axes = [axis % len(sides) for axis in attribute(node, "axes", range(len(sides)))]
    sizes, scales = integers(node, 3), constant(operand(node, 2))
    settings = {name: attribute(node, name) for name in node.attributes if name != "axes"}
    policy = settings.get("keep_aspect_ratio_policy", "stretch") if sizes else "stretch"
    maps = {}
    request: list[np.ndarray | None]
    for index, axis in enumerate(axes):
        length = sides[axis]
        impulses = np.eye(length, dtype=np.float32).reshape(length, 1, length, 1)
        if not sizes:
            assert scales is not None
            if scales[index] == 1:
                continue
            request = [np.array([1, 1, scales[index], 1], np.float32)]
        elif policy == "stretch":
            if sizes[index] == length:
                continue
            request = [None, np.array([length, 1, sizes[index], 1])]
        else:
            # One axis sets the scale of all, so the probe has that axis too.
            choose = min if policy == "not_larger" else max
            size, ruler = choose(
                zip(sizes, (sides[each] for each in axes), strict=True), key=lambda pair: pair[0] / pair[1]
            )
            impulses = np.repeat(impulses, ruler, axis=3)
            request, settings = [None, np.array([sizes[index], size])], {**settings, "axes": [2, 3]}
        maps[axis] = run_node("Resize", impulses, None, *request, **settings)[:, 0, :, 0].T
    return {axis: _on_grid(weights) for axis, weights in maps.items()}


def _on_grid(weights: np.ndarray) -> np.ndarray:
    """Drops the last bits, in which CPUs may differ."""
    return np.round(weights * 2**20) / np.float32(2**20) + np.float32(0)
