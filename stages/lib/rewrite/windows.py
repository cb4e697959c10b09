"""Convolutions and pools: how far their windows reach, and padding done beside the operator."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, operand, shape, source
from stages.lib.rewrite.passes import Rule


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
    for axis, dilation in enumerate(attribute(node, "dilations")):
        starts = np.arange(window.result[axis]) * window.strides[axis] - before[axis]
        taps = starts + dilation * np.arange(window.kernel[axis])[:, None]
        inside = (taps >= 0) & (taps < window.source[axis])
        taps = np.where(inside, taps, taps[inside.argmax(axis=0), np.arange(len(starts))])
        x = build("Max", *(build("Gather", x, tap.astype(np.int64), axis=axis + 2) for tap in taps))
    return x


def global_pool(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    return build.reduce("ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean", x, range(2, len(shape(x))))


RULES: dict[str, Rule] = {"GlobalAveragePool": global_pool, "GlobalMaxPool": global_pool}
