"""Rewrites of the float graph for ONNX Runtime's integer kernels, which keep channels last and take them in blocks.

The runtime puts a Transpose on each side of an integer Conv, and drops any two that cancel. So a detour through
channels-last between two such Convs costs nothing.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Editor, Note, set_attributes
from stages.lib.graph.nodes import (
    attribute,
    attributes,
    constant,
    dims,
    escapes,
    float_inputs,
    image_dims,
    kind,
    operand,
    producer,
    scalar,
    sole_reader,
    source,
    typical_shape,
)
from stages.lib.int8.costs import DEPTHWISE_STEP, INPUT_STEP, OUTPUT_STEP, ConvShape, work_of
from stages.lib.int8.parameters import place
from stages.lib.int8.recipe import Drafting, Finishing
from stages.lib.rewrite.integer_forms import CHANNELS_FIRST, CHANNELS_LAST
from stages.lib.rewrite.passes import apply_rule, each_node
from stages.targets.quantize.costs import FOLDED, TABLE, Folded
from stages.targets.quantize.stems import StemFold

FEWEST_OUTPUTS = 16
DOUBLED = Note[int]("doubled")
"""On the nodes that padding made twice as wide. The first of them has the number of real channels, and the others 0."""
# Each treats every channel on its own, and gives finite values for zeros.
_CHANNELWISE = (
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
)
# Padding must save this many nanoseconds, and this share of the time of the nodes that it widens.
_LEAST_SAVING, _LEAST_SHARE = 10_000, 0.1


@each_node("Conv")
def fold_stems(node: ir.Node, build: Builder) -> None:
    """A stride-2 Conv on an image's few channels becomes a stride-1 Conv on its 2x2 blocks, with four times as many."""
    shape, result = image_dims(node.inputs[0]), dims(node.outputs[0])
    if shape is None or result is None or not layers.has_weights(node) or layers.groups(node) > 1:
        return
    weights, (batch, channels, height, width) = layers.weights(node), shape
    plain = attribute(node, "strides") == [2, 2] and set(attribute(node, "dilations", [1])) == {1}
    quick = result[1] >= FEWEST_OUTPUTS and result[1] % OUTPUT_STEP == 0
    fold = StemFold.of(weights.shape[2:], layers.padding(node, shape[2:])[:2], shape[2:], result[2:])
    if not plain or not quick or channels >= INPUT_STEP or fold is None:
        return
    FOLDED.set(node, Folded(fold, source(node), attributes(node)))
    # Each Transpose moves one axis, which the runtime does several times quicker than SpaceToDepth.
    x = build.transpose(build("Reshape", source(node), [batch * channels, height // 2, 2, width]), (0, 2, 1, 3))
    x = build.transpose(build("Reshape", x, [batch, 2 * channels, height * width // 4, 2]), (0, 2, 1, 3))
    x = build.transpose(build("Reshape", x, [batch, height // 2, width // 2, 4 * channels]), CHANNELS_FIRST)
    node.replace_input_with(0, x)
    build.editor.set_input(node, 1, fold.folded(weights).reshape(-1, 4 * channels, *fold.window))
    node.attributes.clear()
    set_attributes(node, pads=[*fold.before.tolist(), *fold.after.tolist()])


def enlarge_channels_last(editor: Drafting) -> None:
    """Nearest-neighbour enlargement and DepthToSpace copy all of a pixel's channels at once, not byte by byte."""
    integer = place(editor.graph, editor.reasons)
    for node in editor.nodes("Resize", "DepthToSpace"):
        if node in integer:
            apply_rule(editor, resize_to_gathers if kind(node) == "Resize" else _blocks_to_rows, node)


def _blocks_to_rows(node: ir.Node, build: Builder) -> ir.Value | None:
    shape, block = image_dims(node.inputs[0]), attribute(node, "blocksize")
    if shape is None or attribute(node, "mode", "DCR") != "DCR":
        return None
    batch, channels, height, width = shape
    x = build.reshape(build.transpose(source(node), CHANNELS_LAST), [batch * height, width, block, channels // block])
    x = build.reshape(build.transpose(x, (0, 2, 1, 3)), [batch, height * block, width * block, channels // block**2])
    return build.transpose(x, CHANNELS_FIRST)


def resize_to_gathers(node: ir.Node, build: Builder) -> ir.Value | None:
    shape, result = image_dims(node.inputs[0]), dims(node.outputs[0])
    if shape is None or result is None or shape[:2] != result[:2] or not _repeats(node):
        return None
    if result[2] % shape[2] or result[3] % shape[3] or result == shape:
        return None
    x = build.transpose(source(node), CHANNELS_LAST)
    for axis in (2, 1):
        picks = np.arange(shape[axis + 1], dtype=np.int32).repeat(result[axis + 1] // shape[axis + 1])
        x = build("Gather", x, picks, axis=axis)
    return build.transpose(x, CHANNELS_FIRST)


def _repeats(node: ir.Node) -> bool:
    rule = (
        attribute(node, "coordinate_transformation_mode", "half_pixel"),
        attribute(node, "nearest_mode", "round_prefer_floor"),
    )
    centred = rule[0] in ("half_pixel", "pytorch_half_pixel") and rule[1].startswith("round")
    scales = constant(operand(node, 2))
    whole = scales is None or not (scales % 1).any()
    return attribute(node, "mode", "nearest") == "nearest" and whole and (centred or rule == ("asymmetric", "floor"))


def shuffles_to_gathers(editor: Editor) -> None:
    """Reshape, Transpose, Reshape that only reorders channels is one Gather, twenty times quicker in integers."""
    for first in editor.nodes("Reshape"):
        shape, middle = image_dims(first.inputs[0]), dims(first.outputs[0])
        turn = sole_reader(first.outputs[0])
        if shape is None or middle is None or turn is None or not editor.is_free(turn, "Transpose"):
            continue
        last = sole_reader(turn.outputs[0])
        if last is None or not editor.is_free(last, "Reshape"):
            continue
        planes = np.arange(math.prod(shape)).reshape(middle).transpose(attribute(turn, "perm"))
        if dims(last.outputs[0]) == shape:
            _gather_channels(editor, source(first), last.outputs[0], planes.reshape(shape))
            continue
        # An export from NCNN-minded code keeps the groups on a new first axis, then picks them one by one.
        for pick in last.outputs[0].consumers():
            index, stacked = constant(operand(pick, 1)), dims(last.outputs[0])
            if editor.is_free(pick, "Gather") and index is not None and stacked is not None:
                picked = planes.reshape(stacked).take(index, attribute(pick, "axis", 0))
                _gather_channels(editor, source(first), pick.outputs[0], picked)


def _gather_channels(editor: Editor, x: ir.Value, result: ir.Value, positions: np.ndarray) -> None:
    """`positions` says where in `x` each element of `result` comes from."""
    shape, node = dims(x), result.producer()
    if shape is None or node is None or positions.ndim != 4:
        return
    channels = positions[0, :, 0, 0] // (shape[2] * shape[3])
    if channels.max() < shape[1] and np.array_equal(np.arange(math.prod(shape)).reshape(shape)[:, channels], positions):
        editor.replace(result, editor.before(node)("Gather", x, channels, name=f"{node.name}/gather", axis=1))


def pad_channels(editor: Editor) -> None:
    """Adds channels of zeros where they let a Conv take the quick kernel.

    The tensors keep their names, and so their statistics: the added channels are multiplied by zero in the end.
    """
    seen: set[ir.Value] = set()
    for conv in editor.nodes("Conv"):
        if conv.outputs[0] in seen or not (shape := image_dims(conv.outputs[0])):
            continue
        tensors = [conv.outputs[0]]
        nodes = _nodes_around(editor, tensors, shape[1])
        seen.update(tensors)
        if nodes is None:
            continue
        rounded_up = (shape[1] + -shape[1] % step for step in (INPUT_STEP, OUTPUT_STEP, DEPTHWISE_STEP))
        times = {
            count: _time(nodes, tensors, count) for count in (shape[1], *rounded_up, max(FEWEST_OUTPUTS, shape[1]))
        }
        best = min(times, key=times.__getitem__)
        if times[shape[1]] - times[best] > max(_LEAST_SAVING, _LEAST_SHARE * times[shape[1]]):
            _resize(editor, nodes, tensors, best)
            if 2 * shape[1] <= best:
                for node in nodes:
                    DOUBLED.set(node, shape[1] if node is conv else DOUBLED.of(node) or 0)


def unpad_channels(editor: Finishing) -> None:
    """Where the layers around a few channels all stay float, padding would only double their work."""
    for conv in editor.nodes("Conv"):
        tensors = [conv.outputs[0]]
        count, shape = DOUBLED.of(conv), image_dims(conv.outputs[0])
        if count and shape and (nodes := _nodes_around(editor, tensors, shape[1])):
            _resize(editor, nodes, tensors, count)


def _nodes_around(editor: Editor, tensors: list[ir.Value], channels: int) -> list[ir.Node] | None:
    """Adds the tensors that must have as many channels. None if anything but a Conv would notice more of them."""
    nodes: dict[ir.Node, None] = {}
    for value in tensors:
        shape = image_dims(value)
        if escapes(value) or value.producer() is None or shape is None or shape[1] != channels:
            return None
        for node in (producer(value), *value.consumers()):
            is_conv = editor.is_free(node, "Conv") and layers.has_weights(node)
            constants = [each for each in node.inputs if each is not None and each not in float_inputs(node)]
            channelwise = editor.is_free(node, *_CHANNELWISE) and all(scalar(each) is not None for each in constants)
            if (channelwise and len(node.outputs) == 1) or (is_conv and layers.is_depthwise(node)):
                tensors += [each for each in dict.fromkeys([*float_inputs(node), *node.outputs]) if each not in tensors]
            elif not is_conv or layers.groups(node) > 1:
                return None
            nodes[node] = None
    return list(nodes)


def _time(nodes: list[ir.Node], tensors: list[ir.Value], count: int) -> float:
    total = 0.0
    for node in nodes:
        if kind(node) != "Conv":
            total += work_of(node).time(TABLE, "int8") * count / [*typical_shape(tensors[0]), 1, 1][1]
            continue
        shape = ConvShape.of(node)
        padded = replace(
            shape,
            inputs=count if source(node) in tensors else shape.inputs,
            outputs=count if node.outputs[0] in tensors else shape.outputs,
            groups=count if shape.groups > 1 else 1,
        )
        total += padded.work().time(TABLE, "int8")
    return total


def _resize(editor: Editor, nodes: list[ir.Node], tensors: list[ir.Value], count: int) -> None:
    for node in (node for node in nodes if kind(node) == "Conv"):
        weights, depthwise = layers.weights(node), layers.groups(node) > 1
        outputs = count if node.outputs[0] in tensors else len(weights)
        inputs = count if source(node) in tensors and not depthwise else weights.shape[1]
        editor.set_input(node, 2, np.pad(layers.bias(node), (0, count))[:outputs])
        editor.set_input(node, 1, np.pad(weights, [(0, count), (0, count), (0, 0), (0, 0)])[:outputs, :inputs])
        if depthwise:
            set_attributes(node, group=count)
    for value in tensors:
        batch, _, *sides = dims(value) or ()
        value.shape = ir.Shape([batch, count, *sides])
