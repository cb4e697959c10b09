"""Lowers convolutions, pools, resizing and matrix products. Along one spatial axis, a map is given a height of 1."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import attribute, constant, is_used, kind, operand, scalar, shape, source
from stages.lib.rewrite.windows import Window, transposed_crops, window_pads
from stages.targets.litert.operators import padded
from stages.targets.litert.program import FLOAT, Tensor
from stages.targets.litert.views import CHANNELS_LAST, RESIZE, Lowering, Rule, Unsupported, View, permuted


def stored_weights(code: str, weights: np.ndarray) -> np.ndarray:
    """From ONNX's order, with the output channels first, to the order that this operator reads."""
    if code == "FULLY_CONNECTED":
        return weights
    weights = weights.reshape(_as_image(weights.shape))
    return weights.transpose((1, 2, 3, 0) if code == "DEPTHWISE_CONV_2D" else CHANNELS_LAST)


def _as_image(dims: tuple[int, ...]) -> tuple[int, ...]:
    return dims if len(dims) == 4 else (*dims[:2], 1, dims[2])


def _pair(values: np.ndarray | list[int], missing: int = 1) -> tuple[int, int]:
    return (missing, int(values[0])) if len(values) == 1 else (int(values[0]), int(values[1]))


def _image(value: ir.Value, lowering: Lowering) -> Tensor:
    view = lowering.view(value)
    if len(view.axes) not in (3, 4) or view.tensor.dtype != FLOAT:
        raise Unsupported("only floats with one or two spatial axes are converted")
    tensor = lowering.arranged(view, (0, *range(2, len(view.axes)), 1))
    return lowering.reshaped(tensor, permuted(_as_image(view.shape), CHANNELS_LAST))


def _result_shape(node: ir.Node) -> tuple[int, ...]:
    return permuted(_as_image(tuple(shape(node.outputs[0]))), CHANNELS_LAST)


def _result(node: ir.Node, tensor: Tensor, lowering: Lowering) -> View:
    dims = shape(node.outputs[0])
    axes = (0, *range(2, len(dims)), 1)
    return View(lowering.reshaped(tensor, permuted(dims, axes)), axes)


def padding_mode(node: ir.Node) -> str | None:
    """SAME or VALID, if LiteRT's own padding puts the windows where the node does."""
    window = Window.of(node)
    before, _ = window_pads(node, window.overhang)
    if not before.any() and (window.overhang <= 0).all():
        return "VALID"
    same_size = (window.result == -(-window.source // window.strides)).all()
    return "SAME" if same_size and (before == np.maximum(window.overhang, 0) // 2).all() else None


def _windowed(node: ir.Node, fill: float, lowering: Lowering) -> tuple[Tensor, dict[str, Any]]:
    """The input, padded where LiteRT's own padding would differ, and the options for padding and strides."""
    x, window, mode = _image(source(node), lowering), Window.of(node), padding_mode(node)
    if mode is None:
        before, _ = window_pads(node, window.overhang)
        sides = zip(_pair(before, 0), _pair(np.maximum(window.overhang - before, 0), 0), strict=True)
        names, x = x.onnx_names, padded(x, np.array([(0, 0), *sides, (0, 0)]), fill, lowering)
        x.onnx_names = names
    height, width = _pair(window.strides)
    return x, {"padding": mode or "VALID", "strideH": height, "strideW": width}


def _bias(node: ir.Node, channels: int, lowering: Lowering) -> Tensor:
    given = operand(node, 2)
    return Tensor.constant(np.zeros(channels, FLOAT)) if given is None else lowering.arranged(lowering.view(given))


def conv(node: ir.Node, lowering: Lowering) -> View:
    x, options = _windowed(node, 0.0, lowering)
    result, groups = _result_shape(node), layers.groups(node)
    options["dilationHFactor"], options["dilationWFactor"] = _pair(attribute(node, "dilations", [1]))
    code = "DEPTHWISE_CONV_2D" if 1 < groups == x.shape[3] else "CONV_2D"
    if code == "DEPTHWISE_CONV_2D":
        options["depthMultiplier"] = result[3] // groups
    given = lowering.view(node.inputs[1])
    given = (
        given
        if len(given.axes) == 4
        else View.plain(lowering.reshaped(lowering.arranged(given), _as_image(given.shape)))
    )
    weights = lowering.arranged(given, (1, 2, 3, 0) if code == "DEPTHWISE_CONV_2D" else CHANNELS_LAST)
    return _result(
        node, lowering.add(code, [x, weights, _bias(node, result[3], lowering)], result, **options), lowering
    )


def transposed_padding_mode(node: ir.Node) -> str | None:
    window, (before, after) = Window.of(node), transposed_crops(node)
    if not before.any() and not after.any():
        return "VALID"
    same_size = (window.result == window.source * window.strides).all() and (after >= 0).all()
    return "SAME" if same_size and (before == (before + after) // 2).all() else None


def conv_transpose(node: ir.Node, lowering: Lowering) -> View:
    x, weights = _image(source(node), lowering), constant(node.inputs[1])
    if weights is None:
        raise Unsupported("its weights must be constant")
    result, (height, width) = _result_shape(node), _pair(Window.of(node).strides)
    inputs = result, stored_weights("TRANSPOSE_CONV", weights.swapaxes(0, 1)), x, _bias(node, result[3], lowering)
    options = {"padding": transposed_padding_mode(node), "strideH": height, "strideW": width}
    return _result(node, lowering.add("TRANSPOSE_CONV", inputs, result, FLOAT, **options), lowering)


def pool(node: ir.Node, lowering: Lowering) -> View:
    window, before = Window.of(node), source(node).producer()
    if (window.span != window.kernel).any() or any(map(is_used, node.outputs[1:])):
        raise Unsupported("LiteRT's pools have no dilation and give no indices")
    # More runtimes pad with zeros than with any other value.
    positive = kind(before) == "Relu" or (
        before is not None and kind(before) == "Clip" and scalar(operand(before, 1)) == 0
    )
    x, options = _windowed(node, 0.0 if positive else float(np.finfo(FLOAT).min), lowering)
    options["filterHeight"], options["filterWidth"] = _pair(window.kernel)
    code = "MAX_POOL_2D" if node.op_type == "MaxPool" else "AVERAGE_POOL_2D"
    return _result(node, lowering.add(code, [x], _result_shape(node), **options), lowering)


def resize(node: ir.Node, lowering: Lowering) -> View:
    if (found := RESIZE.of(node)) is None:
        raise Unsupported("its sizes must be constant, and it must not crop")
    code, axes, options = found
    x, result = lowering.arranged(lowering.view(node.inputs[0]), axes), permuted(shape(node.outputs[0]), axes)
    return View(lowering.add(code, [x, result[1:3]], result, **options), axes)


def matrix_product(node: ir.Node, lowering: Lowering) -> View:
    left, right, result = lowering.view(node.inputs[0]), lowering.view(node.inputs[1]), shape(node.outputs[0])
    if left.tensor.dtype != FLOAT:
        raise Unsupported("only floats are converted")
    if layers.has_weights(node):
        x, weights = lowering.with_last(left, -1), layers.weights(node)
        rows = lowering.reshaped(x.tensor, (math.prod(x.tensor.shape[:-1]), weights.shape[1]))
        operands = rows, weights, layers.bias(node)
        product = lowering.add("FULLY_CONNECTED", operands, (rows.shape[0], len(weights)), keepNumDims=False)
        return View(lowering.reshaped(product, permuted(result, x.axes)), x.axes)
    first, (second, swapped) = lowering.arranged(left), _matrices(right, lowering)
    return View.plain(lowering.add("BATCH_MATMUL", [first, second], result, adjY=swapped))


def _matrices(view: View, lowering: Lowering) -> tuple[Tensor, bool]:
    """The tensor, and whether its last two axes are swapped, which the operator undoes by itself."""
    rank = len(view.axes)
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    if view.place(-2) == rank - 1:
        return lowering.arranged(view, swapped), True
    return lowering.arranged(view), False


RULES: dict[str, Rule] = {
    **dict.fromkeys(("AveragePool", "MaxPool"), pool),
    **dict.fromkeys(("Gemm", "MatMul"), matrix_product),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Resize": resize,
}
