"""Convolutions and pools: how far their windows reach, padding done beside the operator, and their inverses."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Note
from stages.lib.graph.nodes import attribute, dtype, has_constants, integers, operand, operands, shape, source
from stages.lib.rewrite.passes import Rule

_POOLED = Note[tuple[list[int], list[int]]]("pooled")
"""On the indices of a MaxPool whose windows lie side by side: the shape that it read, and its strides."""


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis."""

    source: np.ndarray
    result: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    span: np.ndarray

    @classmethod
    def of(cls, node: ir.Node) -> "Window":
        size, result = (np.array(shape(value)[2:]) for value in (source(node), node.outputs[0]))
        kernel = np.array(attribute(node, "kernel_shape") or shape(source(node, 1))[2:])
        strides, dilations = (np.array(attribute(node, name, [1] * len(size))) for name in ("strides", "dilations"))
        return cls(size, result, kernel, strides, (kernel - 1) * dilations + 1)

    @property
    def overhang(self) -> np.ndarray:
        """How far the windows reach beyond the input, at both ends together."""
        return (self.result - 1) * self.strides + self.span - self.source


def window_pads(node: ir.Node, total: np.ndarray, derived: bool = False) -> tuple[np.ndarray, np.ndarray]:
    mode = attribute(node, "auto_pad", "NOTSET")
    if derived or mode.startswith("SAME"):
        total = np.maximum(total, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return before, total - before
    pads = np.array(attribute(node, "pads", [0] * 2 * len(total))) * (mode != "VALID")
    return pads[: len(total)], pads[len(total) :]


def transposed_crops(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """What a ConvTranspose drops before and after its full result. A negative amount adds to it."""
    window = Window.of(node)
    full = (window.source - 1) * window.strides + window.span
    extra = np.array(attribute(node, "output_padding", 0))
    before, _ = window_pads(node, full + extra - window.result, derived="output_shape" in node.attributes)
    after = full - before - window.result
    return before, after


def cropped_conv_transpose(node: ir.Node, build: Builder) -> ir.Value:
    before, after = transposed_crops(node)
    kept = {name: attribute(node, name) for name in ("strides", "dilations", "group") if name in node.attributes}
    bias, grows = operand(node, 2), (after < 0).any()
    result = build("ConvTranspose", *node.inputs[: 2 if grows else 3], **kept)
    result = build("Pad", result, [0, 0, *(-before).tolist(), 0, 0, *(-after).tolist()])
    if grows and bias is not None:
        result = build("Add", result, build.reshape(bias, shape(bias) + [1] * len(before)))
    return result


def padded_pool(node: ir.Node, build: Builder) -> ir.Value:
    """A Pad, a pool with no padding, and for an average the correction at the edges."""
    window, counts_padding = Window.of(node), attribute(node, "count_include_pad", 0)
    before, declared = window_pads(node, window.overhang)
    needed = np.maximum(window.overhang - before, 0)
    # A window that holds padding also holds the edge, so repeating the edge changes no maximum.
    mode = "edge" if node.op_type == "MaxPool" else "constant"
    padded = build("Pad", source(node), [0, 0, *before.tolist(), 0, 0, *needed.tolist()], mode=mode)
    result = build(node.op_type, padded, kernel_shape=window.kernel.tolist(), strides=window.strides.tolist())
    if node.op_type == "MaxPool":
        return result
    low, high = (-before, window.source + declared) if counts_padding else (0 * before, window.source)
    factors = []
    for axis, length in enumerate(window.kernel):
        starts = np.arange(window.result[axis]) * window.strides[axis] - before[axis]
        factors.append(length / (np.minimum(starts + length, high[axis]) - np.maximum(starts, low[axis])))
    correction = functools.reduce(np.multiply.outer, factors).astype(np.float32)
    return result if (correction == 1).all() else build("Mul", result, correction)


def dilated_maximum(node: ir.Node, window: Window, before: np.ndarray, build: Builder) -> ir.Value:
    """A dilated MaxPool as maxima of shifted copies, one axis at a time. Padding repeats a value inside the window."""
    x = source(node)
    for axis, taps in enumerate(_taps(node, window, before)):
        x = build("Max", *(build("Gather", x, tap, axis=axis + 2) for tap in taps))
    return x


def _taps(node: ir.Node, window: Window, before: np.ndarray) -> Iterator[np.ndarray]:
    """For each axis, the place that each position of the window (row) reads for each result (column)."""
    for axis, dilation in enumerate(attribute(node, "dilations", [1] * len(before))):
        starts = np.arange(window.result[axis]) * window.strides[axis] - before[axis]
        taps = starts + dilation * np.arange(window.kernel[axis])[:, None]
        inside = (taps >= 0) & (taps < window.source[axis])
        yield np.where(inside, taps, taps[inside.argmax(axis=0), np.arange(len(starts))]).astype(np.int64)


def maximum_with_indices(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    """Each window's values are gathered side by side. Of equal ones the first wins, as in ONNX Runtime."""
    x, window, sizes = source(node), Window.of(node), shape(node.outputs[0])
    if attribute(node, "storage_order") or dtype(x).kind != "f":
        return None
    before, _ = window_pads(node, window.overhang)
    places = np.zeros((1, 1), np.int64)
    for length, taps in zip(window.source, _taps(node, window, before), strict=True):
        places = (places[:, None, :, None] * length + taps[None, :, None]).reshape(len(places) * len(taps), -1)
    (count, results), planes = places.shape, sizes[0] * sizes[1]
    windows = build("Gather", build.reshape(x, [planes, int(window.source.prod())]), places.ravel(), axis=1)
    windows = build.reshape(windows, [planes, count, results])
    largest = build.reduce("ReduceMax", windows, [1])
    # The positions count down, and the others get 0. They are small, so that fp16 holds them too.
    countdown = np.arange(count, 0, -1, dtype=np.float32)[:, None]
    first = build.reduce(
        "ReduceMax", build("Mul", build.cast(build("Equal", windows, largest), np.float32), countdown), [1]
    )
    rows = build("Mul", build("Sub", np.array(count), build.cast(first, np.int64)), np.array(results))
    indices = build("Gather", places.ravel(), build("Add", rows, np.arange(results)), axis=0)
    indices = build.reshape(build("Add", indices, np.arange(planes).reshape(-1, 1, 1) * window.source.prod()), sizes)
    if (window.span <= window.strides).all() and not before.any():
        _POOLED.set(indices, (shape(x), window.strides.tolist()))
    return [build.reshape(largest, sizes), indices]


def max_unpool(node: ir.Node, build: Builder) -> ir.Value | None:
    """Each value is repeated over its window, and kept where its index points. Those must come from such a MaxPool."""
    (x, indices), sizes, pooled = operands(node)[:2], shape(node.outputs[0]), _POOLED.of(source(node, 1))
    if pooled is None or pooled[0] != sizes or shape(x) != shape(indices):
        return None
    plane, spatial = math.prod(sizes[2:]), [1] * (len(sizes) - 2)
    indices = build("Sub", indices, np.arange(sizes[0] * sizes[1]).reshape(*sizes[:2], *spatial) * plane)
    for axis, stride in enumerate(pooled[1], 2):
        repeats = np.minimum(np.arange(sizes[axis]) // stride, shape(x)[axis] - 1)
        x, indices = (build("Gather", each, repeats, axis=axis) for each in (x, indices))
    return build("Where", build("Equal", indices, np.arange(plane).reshape(sizes[2:])), x, 0.0)


def columns_to_image(node: ir.Node, build: Builder) -> ir.Value | None:
    """Col2Im is a ConvTranspose of each channel, with a filter of a single 1 for each position of the block."""
    if not has_constants(node):
        return None
    sizes, block = shape(node.outputs[0]), np.array(integers(node, 2))
    strides, dilations = (np.array(attribute(node, name, [1] * len(block))) for name in ("strides", "dilations"))
    pads, count = attribute(node, "pads", [0] * 2 * len(block)), int(block.prod())
    steps, rest = np.divmod(sizes[2:] + np.reshape(pads, (2, -1)).sum(axis=0) - (block - 1) * dilations - 1, strides)
    columns = build.reshape(source(node), [sizes[0] * sizes[1], count, *(steps + 1).tolist()])
    settings = {"strides": strides.tolist(), "dilations": dilations.tolist(), "output_padding": rest.tolist()}
    filters = np.eye(count, dtype=np.float32).reshape(count, 1, *block)
    return build.reshape(build("ConvTranspose", columns, filters, pads=pads, **settings), sizes)


def global_pool(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    return build.reduce("ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean", x, range(2, len(shape(x))))


RULES: dict[str, Rule] = {
    "Col2Im": columns_to_image,
    "GlobalAveragePool": global_pool,
    "GlobalMaxPool": global_pool,
    "MaxUnpool": max_unpool,
}
