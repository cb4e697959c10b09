"""Sampling at computed places: RoiAlign as a GridSample and an average, and AffineGrid as a matrix product."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, operands, shape, source
from stages.lib.rewrite.passes import Rule


def roi_align(node: ir.Node, build: Builder) -> ir.Value | None:
    """With `sampling_ratio` 0, the number of samples depends on each box. GridSample came with opset 16."""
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
