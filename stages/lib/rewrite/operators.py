"""Operators with a slow integer kernel, or none, written as ones with a quick kernel."""

import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.nodes import (
    attribute,
    constant,
    dims,
    image_dims,
    operand,
    producer,
    shape,
    sole_reader,
    source,
    split_constant,
)
from stages.lib.rewrite.fold import as_affine, per_channel
from stages.lib.rewrite.passes import each_node

# The depthwise kernel's cost grows with the window, and the pooling kernel's hardly does.
_LARGEST_WINDOW = 9
# An integer Gemm with fewer results than this is no quicker than a float Conv.
_FEWEST_COLUMNS = 16
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


@each_node("ReduceMean")
def means_to_pools(node: ir.Node, build: Builder) -> ir.Value | None:
    axes = constant(operand(node, 1)) if operand(node, 1) else attribute(node, "axes")
    if image_dims(node.inputs[0]) is None or axes is None or sorted(int(axis) % 4 for axis in axes) != [2, 3]:
        return None
    result = build("GlobalAveragePool", source(node), name=f"{node.name}/pool")
    return result if attribute(node, "keepdims", 1) else build("Flatten", result)


@each_node("AveragePool")
def pools_to_convs(node: ir.Node, build: Builder) -> ir.Value | None:
    shape, result = image_dims(node.inputs[0]), dims(node.outputs[0])
    if shape is None or result is None or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    window, strides = attribute(node, "kernel_shape"), attribute(node, "strides", [1, 1])
    pads = attribute(node, "pads", [0] * 4)
    whole = tuple((shape[2 + i] + pads[i] + pads[2 + i] - window[i]) // strides[i] + 1 for i in (0, 1))
    even = not any(pads) or attribute(node, "count_include_pad")
    plain = set(attribute(node, "dilations", [1])) == {1} and whole == result[2:]
    if not (even and plain) or math.prod(window) > _LARGEST_WINDOW:
        return None
    weights = np.full((shape[1], 1, *window), 1 / math.prod(window), np.float32)
    return build("Conv", source(node), weights, name=f"{node.name}/conv", group=shape[1], strides=strides, pads=pads)


@each_node("BatchNormalization")
def batch_norms_to_convs(node: ir.Node, build: Builder) -> ir.Value | None:
    """Those that follow an Add or a Concat, as in DenseNet, have no Conv to fold into."""
    shape = image_dims(node.inputs[0])
    if shape is None or source(node).producer() is None or (affine := as_affine(node, 4, shape[1])) is None:
        return None
    factor, shift = (part.astype(np.float32) for part in affine)
    return build("Conv", source(node), factor.reshape(-1, 1, 1, 1), shift, name=f"{node.name}/conv", group=shape[1])


def matmuls_to_gemms(editor: Editor) -> None:
    """The runtime would merge MatMul and Add into a Gemm with a float bias, which has no integer kernel."""
    rows: dict[ir.Value, ir.Value] = {}
    for node in editor.nodes("MatMul"):
        x, end = source(node), node.outputs[0]
        if not layers.has_weights(node) or not x.shape or (len(x.shape) != 2 and not (dims(x) and dims(end))):
            continue
        outputs, inputs = layers.weights(node).shape
        bias, add = np.zeros(outputs), sole_reader(end)
        if add is not None and editor.is_free(add, "Add") and (parts := split_constant(add)):
            found = per_channel(parts[1], len(x.shape), outputs, axis=-1)
            if found is not None:
                bias, end = found, add.outputs[0]
        build = editor.before(node)
        if len(x.shape) != 2 and x not in rows:
            rows[x] = build("Reshape", x, [math.prod(shape(x)) // inputs, inputs])
        result = build("Gemm", rows.get(x, x), node.inputs[1], bias.astype(np.float32))
        producer(result).name, node.name = node.name, None
        editor.replace(end, build("Reshape", result, shape(node.outputs[0])) if x in rows else result)


def pointwise_conv_to_gemm(node: ir.Node, build: Builder) -> ir.Value | None:
    """An integer Gemm can give floats, where an integer Conv must round its result."""
    shape = image_dims(node.inputs[0])
    if shape is None or not layers.has_weights(node):
        return None
    weights, (batch, channels, height, width) = layers.weights(node), shape
    unstrided = set(attribute(node, "strides", [1])) == {1} and not any(layers.padding(node, shape[2:]))
    if weights.shape[1:] != (channels, 1, 1) or not unstrided or len(weights) < _FEWEST_COLUMNS:
        return None
    rows = build("Reshape", build.transpose(source(node), CHANNELS_LAST), [batch * height * width, channels])
    rows = build("Gemm", rows, weights[:, :, 0, 0].T, layers.bias(node))
    producer(rows).name, node.name = node.name, None
    return build.transpose(build("Reshape", rows, [batch, height, width, len(weights)]), CHANNELS_FIRST)
