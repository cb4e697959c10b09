"""ONNX Runtime spends tens of nanoseconds on each row of a broadcast or a Softmax. These make the rows long."""

import math
from collections.abc import Collection

import numpy as np

from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import attribute, constant, dims, is_activation, kind, producer, source
from stages.lib.int8.rewrites.operators import image_dims

_MANY_ROWS = 512
_SHORT_ROW = 32
# The most values that a constant may grow to.
_LONGEST_CONSTANT = 2048
_MOST_GATED_CHANNELS = 128


def lengthen_constants(editor: Editor) -> None:
    """A constant for each channel of a channels-last image is repeated for a row of pixels."""
    for node in editor.nodes("Add", "Sub", "Mul", "Div"):
        shape = dims(node.outputs[0])
        if not is_activation(node.outputs[0]) or shape is None or len(shape) < 2 or not 1 < shape[-1] <= _SHORT_ROW:
            continue
        if math.prod(shape[:-1]) < _MANY_ROWS or shape[-2] * shape[-1] > _LONGEST_CONSTANT:
            continue
        for index, array in enumerate(map(constant, node.inputs)):
            if array is not None and array.shape[-1:] == (array.size,) == shape[-1:]:
                editor.set_input(node, index, np.tile(array, (shape[-2], 1)))


def spell_out_softmaxes(editor: Editor) -> None:
    """Over the few bins of a box decoder, reductions and Exp along whole planes are many times quicker."""
    for node in editor.nodes("Softmax"):
        shape = dims(node.outputs[0])
        if not is_activation(node.outputs[0]) or not shape or editor.opset < 13:
            continue
        axis = attribute(node, "axis", -1) % len(shape)
        if shape[axis] > _SHORT_ROW or math.prod(shape[axis + 1 :]) < _MANY_ROWS // 8:
            continue
        x, axes = source(node), np.array([axis])
        if editor.opset < 18:
            largest = editor.add(node, "ReduceMax", [x], axes=[axis])
        else:
            largest = editor.add(node, "ReduceMax", [x, axes])
        powers = editor.add(node, "Exp", [editor.add(node, "Sub", [x, largest])])
        editor.replace(
            node.outputs[0], editor.add(node, "Div", [powers, editor.add(node, "ReduceSum", [powers, axes])])
        )


def lengthen_gates(editor: Editor, integer: Collection[str]) -> None:
    """In a QDQ graph, the integer gate of a squeeze-and-excite block is repeated for a row of pixels."""
    for node in editor.nodes("Mul"):
        shapes = [image_dims(value) for value in node.inputs]
        for index, (gate, image) in enumerate((shapes, shapes[::-1])):
            if node.name not in integer or not gate or not image or gate != (*image[:2], 1, 1):
                continue
            widening = source(node, index).producer()
            if (
                kind(widening) == "DequantizeLinear"
                and image[2] * image[3] >= _MANY_ROWS
                and image[1] <= _MOST_GATED_CHANNELS
            ):
                levels, *grid = producer(source(node, index)).inputs
                assert levels is not None
                tiled = editor.add(node, "Tile", [levels, np.array([1, 1, 1, image[3]])], dtype=levels.dtype)
                node.replace_input_with(index, editor.add(node, "DequantizeLinear", [tiled, *grid], name="d"))
