"""Activation functions and other operators with a slow integer kernel, or none, written as ones with a quick kernel."""

import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.nodes import (
    attribute,
    constant,
    dims,
    escapes,
    image_dims,
    kind,
    operand,
    producer,
    scalar,
    shape,
    sole_reader,
    source,
    split_constant,
)
from stages.lib.rewrite.convolutions import split_channel_multipliers, transposed_convs_to_convs
from stages.lib.rewrite.fold import (
    as_affine,
    flush_tiny_weights,
    fold_into_layers,
    merge_reshapes,
    per_channel,
    scale_inputs,
    scale_outputs,
)
from stages.lib.rewrite.passes import Pass, each_node, tidy
from stages.lib.rewrite.shuffles import fold_shuffles_into_convs

# The depthwise kernel's cost grows with the window, and the pooling kernel's hardly does.
_LARGEST_WINDOW = 9
# An integer Gemm with fewer results than this is no quicker than a float Conv.
_FEWEST_COLUMNS = 16
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def fold_affine_after_relu(editor: Editor) -> None:
    """a * Relu(Conv) + b, for scalars with a > 0, is Clip(a * Conv + b, min=b), and the Conv takes a and b."""
    for relu in editor.nodes("Relu"):
        conv = source(relu).producer()
        if not editor.is_free(conv, "Conv") or not layers.has_weights(conv) or sole_reader(source(relu)) is not relu:
            continue
        conv = producer(source(relu))
        factor, shift, end = 1.0, 0.0, relu.outputs[0]
        while (reader := sole_reader(end)) is not None and editor.is_free(reader, "Mul", "Add", "Sub", "Div"):
            affine = as_affine(reader, layers.weights(conv).ndim, 1)
            if affine is None or affine[0].item() <= 0:
                break
            factor, shift = factor * affine[0].item(), shift * affine[0].item() + affine[1].item()
            end = reader.outputs[0]
        if end is not relu.outputs[0]:
            scale_outputs(editor, conv, np.full(len(layers.weights(conv)), factor), shift)
            editor.renew(conv.outputs[0])
            editor.replace(
                end, editor.before(relu)("Clip", conv.outputs[0], np.float32(shift), name=f"{relu.name}/clip")
            )


@each_node("HardSwish")
def split_hard_swishes(node: ir.Node, build: Builder) -> ir.Value:
    """Into HardSigmoid and Mul, which both have a quick integer form."""
    return build("Mul", source(node), _hard_sigmoid(build.editor, node, source(node)), name=f"{node.name}/mul")


def expose_hard_sigmoids(editor: Editor) -> None:
    """Clip(x + 3, 0, 6) / 6, as exporters spell it out, becomes one HardSigmoid."""
    for clip in editor.nodes("Clip"):
        add, reader = source(clip).producer(), sole_reader(clip.outputs[0])
        if reader is None or (scalar(operand(clip, 1)), scalar(operand(clip, 2))) != (0, 6):
            continue
        if add is None or not editor.is_free(add, "Add") or (x := _applied_to(add, 3)) is None:
            continue
        if _divides_by_six(editor, reader):
            editor.replace(reader.outputs[0], _hard_sigmoid(editor, clip, x))
        elif (
            editor.is_free(reader, "Mul") and (last := sole_reader(reader.outputs[0])) and _divides_by_six(editor, last)
        ):
            (other,) = (value for value in reader.inputs if value is not clip.outputs[0])
            product = editor.before(reader)("Mul", other, _hard_sigmoid(editor, clip, x), name=f"{clip.name}/mul")
            editor.replace(last.outputs[0], product)


def _hard_sigmoid(editor: Editor, before: ir.Node, x: ir.Value) -> ir.Value:
    return editor.before(before)("HardSigmoid", x, name=f"{before.name}/gate", alpha=1 / 6, beta=0.5)


def _applied_to(node: ir.Node, number: float) -> ir.Value | None:
    """The activation, if the node's other input is this scalar."""
    parts = split_constant(node)
    if parts is None or parts[1].size != 1 or parts[1].ndim > len(parts[0].shape or ()):
        return None
    return parts[0] if math.isclose(parts[1].item(), number, rel_tol=1e-6) else None


def _divides_by_six(editor: Editor, node: ir.Node) -> bool:
    if editor.is_free(node, "Div"):
        return _applied_to(node, 6) is node.inputs[0]
    return editor.is_free(node, "Mul") and _applied_to(node, 1 / 6) is not None


def flip_steep_prelus(editor: Editor) -> None:
    """A channel with a slope a > 1 is scaled by -a before PRelu and by -1 after, which leaves it the slope 1 / a."""
    for node in editor.nodes("PRelu"):
        before, after, slopes = source(node), node.outputs[0], _slopes(node)
        if slopes is None or slopes.max() <= 1 or sole_reader(before) is not node or escapes(after):
            continue
        around = [before.producer(), *after.consumers()]
        if not all(editor.is_free(conv, "Conv") and layers.has_weights(conv) for conv in around):
            continue
        steep = slopes > 1
        scale_outputs(editor, producer(before), np.where(steep, -slopes, 1))
        for reader in after.consumers():
            scale_inputs(editor, reader, np.where(steep, -1.0, 1))
        flipped = np.where(steep, 1 / np.maximum(slopes, 1), slopes)
        editor.set_input(node, 1, flipped.reshape(-1, 1, 1))
        editor.renew(before)
        editor.renew(after)


@each_node("PRelu")
def prelus_to_max(node: ir.Node, build: Builder) -> ir.Value | None:
    """With no slope above 1, PRelu is Max(x, slope * x), and the product is a depthwise Conv."""
    x, slopes = source(node), _slopes(node)
    if slopes is None or slopes.max() > 1 or kind(x.producer()) not in ("Conv", "Add"):
        return None
    weights = slopes.astype(np.float32).reshape(-1, 1, 1, 1)
    return build(
        "Max", x, build("Conv", x, weights, name=f"{node.name}/slope", group=len(slopes)), name=f"{node.name}/max"
    )


def _slopes(node: ir.Node) -> np.ndarray | None:
    shape, slopes = dims(node.inputs[0]), constant(node.inputs[1])
    if shape is None or len(shape) != 4 or slopes is None or slopes.dtype != np.float32:
        return None
    return per_channel(slopes, 4, shape[1])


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
        factor, bias = np.ones(outputs), np.zeros(outputs)
        while (reader := sole_reader(end)) is not None and editor.is_free(reader, "Add", "Mul"):
            parts = split_constant(reader)
            if (found := parts and per_channel(parts[1], len(x.shape), outputs, axis=-1)) is None:
                break
            factor, bias = (factor, bias + found) if kind(reader) == "Add" else (factor * found, bias * found)
            end = reader.outputs[0]
        weights = (layers.weights(node).T * factor).astype(np.float32) if (factor != 1).any() else node.inputs[1]
        build = editor.before(node)
        if len(x.shape) != 2 and x not in rows:
            rows[x] = build("Reshape", x, [math.prod(shape(x)) // inputs, inputs])
        result = build("Gemm", rows.get(x, x), weights, bias.astype(np.float32))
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


COMMON_FORMS: list[Pass[Editor]] = [
    flush_tiny_weights,
    fold_shuffles_into_convs,
    fold_affine_after_relu,
    split_channel_multipliers,
    transposed_convs_to_convs,
    split_hard_swishes,
    expose_hard_sigmoids,
    flip_steep_prelus,  # Before `prelus_to_max`, which takes no slope above 1.
    means_to_pools,
    batch_norms_to_convs,
    matmuls_to_gemms,
    merge_reshapes,
    fold_into_layers,
    tidy,
]
"""The passes that suit the integer kernels of every runtime. A back end's list starts with them."""
