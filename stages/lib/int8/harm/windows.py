"""The gradient's way back through the operators that slide a window over an image."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import attribute, attributes
from stages.lib.graph.one_node import run_node


def settings_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute(node, name) for name in attributes(node)}


class _Window:
    def __init__(
        self, node: ir.Node, kernel: tuple[int, ...], sides: tuple[int, ...], results: tuple[int, ...]
    ) -> None:
        rank, mode = len(kernel), attribute(node, "auto_pad", "NOTSET")
        self.strides, self.dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
        self.spans = (np.array(kernel) - 1) * self.dilations + 1
        self.covered = (np.array(results) - 1) * self.strides + self.spans
        """The length of the padded input that the windows reach."""
        total = np.maximum(self.covered - sides, 0)
        automatic = total // 2 if mode == "SAME_UPPER" else total - total // 2
        self.before = automatic if mode.startswith("SAME") else np.array(attribute(node, "pads", [0] * rank)[:rank])
        self.after = self.covered - sides - self.before

    def padded(self, array: np.ndarray, fill: float) -> np.ndarray:
        amounts = zip(self.before, np.maximum(self.after, 0), strict=True)
        return np.pad(array, [(0, 0), (0, 0), *amounts], constant_values=fill)

    def unpadded(self, array: np.ndarray, sides: tuple[int, ...]) -> np.ndarray:
        spans = (slice(start, start + side) for start, side in zip(self.before, sides, strict=True))
        array = array[(slice(None), slice(None), *spans)]
        missing = [(0, side - found) for side, found in zip(sides, array.shape[2:], strict=True)]
        return np.pad(array, [(0, 0), (0, 0), *missing]) if np.any(missing) else np.ascontiguousarray(array)


def through_conv(node: ir.Node, gradient: np.ndarray, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    window, groups = _Window(node, weights.shape[2:], x.shape[2:], gradient.shape[2:]), attribute(node, "group", 1)
    pads = np.concatenate([window.spans - 1 - window.before, window.spans - 1 - window.after])
    if set(window.strides) != {1} or pads.min() < 0:
        settings = {"group": groups, "strides": window.strides, "dilations": window.dilations}
        return window.unpadded(run_node("ConvTranspose", gradient, weights, **settings), x.shape[2:])
    # The same, through a quicker kernel.
    flipped = np.flip(weights, tuple(range(2, weights.ndim))).reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    flipped = flipped.reshape(-1, *flipped.shape[2:])
    return run_node("Conv", gradient, flipped, group=groups, dilations=window.dilations, pads=pads.tolist())


def through_conv_transpose(node: ir.Node, gradient: np.ndarray, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    window = _Window(node, weights.shape[2:], gradient.shape[2:], x.shape[2:])
    settings = {"group": attribute(node, "group", 1), "strides": window.strides, "dilations": window.dilations}
    result = run_node("Conv", window.padded(gradient, 0), weights, **settings)
    return result[tuple(map(slice, x.shape))]


def through_max_pool(node: ir.Node, gradient: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    kernel = tuple(attribute(node, "kernel_shape"))
    window = _Window(node, kernel, x.shape[2:], y.shape[2:])
    padded = window.padded(x, -np.inf)
    result, left = np.zeros_like(padded), gradient.copy()
    for offsets in itertools.product(*map(range, kernel)):
        steps = zip(np.multiply(offsets, window.dilations), y.shape[2:], window.strides, strict=True)
        taps: tuple[Any, ...] = (
            ...,
            *(slice(start, start + (count - 1) * step + 1, step) for start, count, step in steps),
        )
        taken = left * (padded[taps] == y)
        result[taps] += taken
        left -= taken
    return window.unpadded(result, x.shape[2:])


def through_resampling(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Exact for means over separate blocks and for repeats. It stands in for other pools and Resize modes too."""
    for axis, (before, after) in enumerate(zip(shape, gradient.shape, strict=True)):
        if after < before:
            gradient = gradient.take(np.arange(before) * after // before, axis) * np.float32(after / before)
        elif after > before:
            gradient = np.add.reduceat(gradient, np.arange(before) * after // before, axis)
    return gradient
