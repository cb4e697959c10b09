"""Operators that sample an image: Resize, whatever its attributes, RoiAlign and AffineGrid.

Every mode of Resize is a linear map along each axis, so ONNX Runtime is asked for that map. A target uses its own
operator where that has the same map. Any other becomes a gather or a matrix product.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, constant, integers, operand, operands, shape, source
from stages.lib.graph.one_node import run_node
from stages.lib.rewrite.passes import Rule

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


def roi_align(node: ir.Node, build: Builder) -> ir.Value | None:
    """A GridSample, which came with opset 16, and an average. With `sampling_ratio` 0, each box has its own count."""
    x, boxes, _ = operands(node)
    (batch, channels, *size), ratio = shape(x), attribute(node, "sampling_ratio", 0)
    if build.opset < 16 or batch != 1 or not ratio or attribute(node, "mode", "avg") != "avg":
        return None
    count, _, rows, columns = shape(node.outputs[0])
    shifted = attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
    boxes = build("Sub", build("Mul", boxes, attribute(node, "spatial_scale", 1.0)), 0.5 if shifted else 0.0)
    start = build.slice(boxes, 1, 0, 2)
    extent = build("Sub", build.slice(boxes, 1, 2, 4), start)
    if not shifted:
        extent = build("Max", extent, 1.0)
    shares = np.meshgrid(*((np.arange(cells * ratio) + 0.5) / (cells * ratio) for cells in (columns, rows)))
    offsets = build("Mul", build.reshape(extent, [count, 1, 2]), np.stack(shares, -1).reshape(-1, 2).astype(np.float32))
    points = build.reshape(
        build("Add", build.reshape(start, [count, 1, 2]), offsets), [1, count * rows * ratio, columns * ratio, 2]
    )

    limits = np.array(size[::-1], np.float32)
    grid = build("Sub", build("Mul", build("Add", points, 0.5), 2 / limits), 1.0)
    # A point more than a pixel outside counts as 0.
    near = build("And", build("GreaterOrEqual", points, -1.0), build("LessOrEqual", points, limits))
    counts = build.reduce("ReduceMin", build.cast(near, np.float32), [3], keepdims=0)
    samples = build("Mul", build("GridSample", x, grid, padding_mode="border"), counts)
    means = build("AveragePool", samples, kernel_shape=[ratio] * 2, strides=[ratio] * 2)
    return build.transpose(build.reshape(means, [channels, count, rows, columns]), [1, 0, 2, 3])


def affine_grid(node: ir.Node, build: Builder) -> ir.Value:
    sizes, aligned = shape(node.outputs[0]), attribute(node, "align_corners", 0)
    axes = [np.linspace(-1, 1, side) * (1 if aligned else (side - 1) / side) for side in sizes[1:-1]]
    places = np.meshgrid(*axes, indexing="ij")[::-1]
    points = np.stack([*places, np.ones_like(places[0])]).reshape(len(axes) + 1, -1).astype(np.float32)
    return build.reshape(build.transpose(build("MatMul", source(node), points), [0, 2, 1]), sizes)


RULES: dict[str, Rule] = {"AffineGrid": affine_grid, "RoiAlign": roi_align}
