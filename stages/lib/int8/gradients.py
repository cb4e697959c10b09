"""Backpropagation through one node: the vector-Jacobian product, from its results to one of its inputs.

Products of matrices run in ONNX Runtime, whose float kernels agree across CPUs. NumPy's BLAS kernels do not.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import attribute, attribute_values, kind
from stages.lib.graph.one_node import run_node

_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast")
_PICKING = ("Slice", "Gather", "GatherElements", "GatherND", "Pad", "Tile", "Expand", "DepthToSpace", "SpaceToDepth")
_ELEMENTWISE = (
    *("Div", "Pow", "Max", "Min", "Sum", "Mean", "Where", "PRelu", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log"),
    *("LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Softsign", "Mish", "Gelu"),
    *("Erf", "Sin", "Cos", "Atan"),
)
# float32 holds every position below this.
_MOST_POSITIONS = 1 << 24


@dataclass(frozen=True)
class Backward:
    """One node's part in a backward pass."""

    node: ir.Node
    inputs: Sequence[np.ndarray]
    """None stands for an input that is absent."""
    outputs: Sequence[np.ndarray]
    gradients: Sequence[np.ndarray]
    """Of the outputs. None stands for one that nothing measured depends on."""
    random: np.random.Generator


def signs(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    size = int(np.prod(shape))
    bits = np.unpackbits(np.frombuffer(random.bytes(size // 8 + 1), np.uint8), count=size)
    return (bits.view(np.int8) * np.int8(2) - np.int8(1)).astype(np.float32).reshape(shape)


def input_gradient(step: Backward, index: int) -> np.ndarray:
    rule = _RULES.get(kind(step.node))
    usable = rule is not None and (step.gradients[0] is not None or kind(step.node) == "Split")
    found = rule(step, index) if rule and usable else None
    return found if found is not None and found.shape == step.inputs[index].shape else _estimated(step, index)


def _estimated(step: Backward, index: int) -> np.ndarray:
    """For an operator with no rule: it is taken to pass on the relative error of its input."""
    x = step.inputs[index]
    y, gradient = next(pair for pair in zip(step.outputs, step.gradients, strict=True) if pair[1] is not None)
    gain = np.float32(_size(y) / (_size(x) or 1))
    if x.shape == y.shape:
        return gradient * gain
    return signs(step.random, x.shape) * np.float32(gain * _size(gradient) * np.sqrt(y.size / max(x.size, 1)))


def _size(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


def _summed_to(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Undoes broadcasting."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, side in enumerate(padded) if side != gradient.shape[axis])
    return (gradient.sum(axis=axes) if axes else gradient).reshape(shape)


def _by_slope(slope: Callable[[Backward, int], np.ndarray]) -> Callable[[Backward, int], np.ndarray]:
    return lambda step, index: _summed_to(step.gradients[0] * slope(step, index), step.inputs[index].shape)


def _measured_slope(step: Backward, index: int) -> np.ndarray:
    """Any function of single elements, by nudging its input."""
    x = step.inputs[index]
    nudge = (np.abs(x) + np.float32(_size(x.ravel()[:: x.size // 4096 + 1]) / 8 or 1)) * np.float32(2**-9)
    nudged = [x + nudge if position == index else array for position, array in enumerate(step.inputs)]
    return (run_node(step.node.op_type, *nudged, **attribute_values(step.node)) - step.outputs[0]) / nudge


def _picked(step: Backward, index: int) -> np.ndarray | None:
    """Any operator that only picks elements, by running it on their positions."""
    x, others = step.inputs[0], list(step.inputs[1:])
    if index or x.size >= _MOST_POSITIONS:
        return None
    if kind(step.node) == "Pad" and len(others) > 1:
        others[1] = np.zeros((), np.float32)
    positions = np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape)
    taken = run_node(step.node.op_type, positions, *others, **attribute_values(step.node)).astype(np.int64)
    return np.bincount(taken.ravel(), step.gradients[0].ravel(), x.size + 1)[1:].astype(np.float32).reshape(x.shape)


def _concat(step: Backward, index: int) -> np.ndarray:
    axis = attribute(step.node, "axis")
    return np.split(step.gradients[0], np.cumsum([array.shape[axis] for array in step.inputs]), axis)[index]


def _split(step: Backward, index: int) -> np.ndarray:
    parts = zip(step.outputs, step.gradients, strict=True)
    return np.concatenate([np.zeros_like(y) if g is None else g for y, g in parts], attribute(step.node, "axis", 0))


def _product(step: Backward, index: int) -> np.ndarray | None:
    if index > 1 or min(step.inputs[0].ndim, step.inputs[1].ndim) < 2:
        return None
    gradient, other = step.gradients[0], step.inputs[1 - index]
    if kind(step.node) == "MatMul":
        factors = (other.swapaxes(-1, -2), gradient) if index else (gradient, other.swapaxes(-1, -2))
        return _summed_to(run_node("MatMul", *factors), step.inputs[index].shape)
    if index or attribute(step.node, "transA"):
        return None
    settings = {"transB": 1 - attribute(step.node, "transB", 0), "alpha": attribute(step.node, "alpha", 1.0)}
    return run_node("Gemm", gradient, other, **settings)


def _reduction(step: Backward, index: int) -> np.ndarray | None:
    x, listed = step.inputs[0], step.inputs[1] if len(step.inputs) > 1 else None
    axes = attribute(step.node, "axes", range(x.ndim)) if listed is None or not listed.size else listed.tolist()
    kept = [1 if axis in {each % x.ndim for each in axes} else side for axis, side in enumerate(x.shape)]
    if np.prod(kept) != step.outputs[0].size or not x.size:
        return None
    gradient = step.gradients[0].reshape(kept)
    if kind(step.node) in ("ReduceMax", "ReduceMin"):
        return gradient * (x == step.outputs[0].reshape(kept))
    return np.broadcast_to(gradient * np.float32(gradient.size / x.size if "Mean" in kind(step.node) else 1), x.shape)


def _softmax(step: Backward, index: int) -> np.ndarray:
    weighted = step.gradients[0] * step.outputs[0]
    return weighted - step.outputs[0] * weighted.sum(axis=attribute(step.node, "axis", -1), keepdims=True)


def _normalisation(step: Backward, index: int) -> np.ndarray | None:
    if index:
        return None
    x, gain, epsilon = step.inputs[0], step.inputs[1], np.float32(attribute(step.node, "epsilon", 1e-5))
    by_channel = (-1, *[1] * (x.ndim - 2))
    if kind(step.node) == "BatchNormalization":
        return step.gradients[0] * (gain / np.sqrt(step.inputs[4] + epsilon)).astype(np.float32).reshape(by_channel)
    is_layer = kind(step.node) == "LayerNormalization"
    axes = tuple(range(attribute(step.node, "axis", -1) % x.ndim if is_layer else 2, x.ndim))
    centred = x - x.mean(axis=axes, keepdims=True)
    variance = np.square(centred).mean(axis=axes, keepdims=True) + epsilon
    gradient = step.gradients[0] * (gain if is_layer else gain.reshape(by_channel))
    along = centred * (gradient * centred).mean(axis=axes, keepdims=True) / variance
    return (gradient - gradient.mean(axis=axes, keepdims=True) - along) / np.sqrt(variance)


def _transposed(step: Backward, index: int) -> np.ndarray:
    order = attribute(step.node, "perm")
    return step.gradients[0].transpose(None if order is None else np.argsort(order, kind="stable"))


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


_RULES: dict[str, Callable[[Backward, int], np.ndarray | None]] = {
    **dict.fromkeys(_RESHAPING, lambda step, i: None if i else step.gradients[0].reshape(step.inputs[0].shape)),
    **dict.fromkeys(_PICKING, _picked),
    **dict.fromkeys(_ELEMENTWISE, _by_slope(_measured_slope)),
    **dict.fromkeys(("Gemm", "MatMul"), _product),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), _reduction),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "BatchNormalization"), _normalisation),
    **dict.fromkeys(
        ("Resize", "AveragePool", "GlobalAveragePool"),
        lambda step, i: None if i else through_resampling(step.gradients[0], step.inputs[0].shape),
    ),
    **dict.fromkeys(("Relu", "Clip"), _by_slope(lambda step, i: step.inputs[i] == step.outputs[0])),
    "Add": lambda step, i: _summed_to(step.gradients[0], step.inputs[i].shape),
    "Sub": lambda step, i: _summed_to(-step.gradients[0] if i else step.gradients[0], step.inputs[i].shape),
    "Mul": _by_slope(lambda step, i: step.inputs[1 - i]),
    "Sigmoid": _by_slope(lambda step, i: step.outputs[0] * (1 - step.outputs[0])),
    "Softmax": _softmax,
    "Concat": _concat,
    "Split": _split,
    "Transpose": _transposed,
    "Conv": lambda step, i: None if i else through_conv(step.node, step.gradients[0], *step.inputs[:2]),
    "ConvTranspose": lambda step, i: (
        None if i else through_conv_transpose(step.node, step.gradients[0], *step.inputs[:2])
    ),
    "MaxPool": lambda step, i: through_max_pool(step.node, step.gradients[0], step.inputs[0], step.outputs[0]),
}
