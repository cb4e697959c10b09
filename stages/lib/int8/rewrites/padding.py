"""Channels of zeros, added where they let a Conv take ONNX Runtime's quick integer kernel."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.editing import Editor, set_attributes
from stages.lib.graph.nodes import dims, escapes, float_inputs, kind, producer, scalar, source
from stages.lib.graph.walk import typical_shape
from stages.lib.int8.auto.costs import DEPTHWISE_STEP, FEWEST_OUTPUTS, INPUT_STEP, OUTPUT_STEP, ConvShape, node_time
from stages.lib.int8.rewrites.operators import image_dims

# Each treats every channel on its own, and gives finite values for zeros.
_CHANNELWISE = (
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "Add", "Mul"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
)
# Padding must save this many nanoseconds, and this share of the time of the nodes that it widens.
_LEAST_SAVING, _LEAST_SHARE = 10_000, 0.1


def pad_channels(editor: Editor) -> None:
    """The tensors keep their names, and so their statistics: the added channels are multiplied by zero in the end."""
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
            _pad(editor, nodes, tensors, best)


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
            total += node_time(node, True) * count / [*typical_shape(tensors[0]), 1, 1][1]
            continue
        shape = ConvShape.of(node)
        total += replace(
            shape,
            inputs=count if source(node) in tensors else shape.inputs,
            outputs=count if node.outputs[0] in tensors else shape.outputs,
            groups=count if shape.groups > 1 else 1,
        ).time(integer=True)
    return total


def _pad(editor: Editor, nodes: list[ir.Node], tensors: list[ir.Value], count: int) -> None:
    for node in (node for node in nodes if kind(node) == "Conv"):
        weights, depthwise = layers.weights(node), layers.groups(node) > 1
        outputs = count - len(weights) if node.outputs[0] in tensors else 0
        inputs = count - weights.shape[1] if source(node) in tensors and not depthwise else 0
        editor.set_input(node, 2, np.pad(layers.bias(node), (0, outputs)))
        editor.set_input(node, 1, np.pad(weights, [(0, outputs), (0, inputs), (0, 0), (0, 0)]))
        if depthwise:
            set_attributes(node, group=count)
    for value in tensors:
        batch, _, *sides = dims(value) or ()
        value.shape = ir.Shape([batch, count, *sides])
