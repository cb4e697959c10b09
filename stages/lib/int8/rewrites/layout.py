"""Rewrites for the layout that ONNX Runtime's integer kernels use: channels last.

The runtime puts a Transpose on each side of an integer Conv, and drops any two that cancel. So a detour through
channels-last between two such Convs costs nothing.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.editing import Editor, set_attributes
from stages.lib.graph.nodes import attribute, attributes, constant, dims, operand, producer, source
from stages.lib.graph.walk import name_of
from stages.lib.int8.auto.costs import FEWEST_OUTPUTS, INPUT_STEP, OUTPUT_STEP
from stages.lib.int8.rewrites.operators import image_dims

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


@dataclass(frozen=True)
class Unfolded:
    """How to undo the fold of a first Conv. It holds no weights, because later passes may rescale them."""

    image: ir.Value
    window: tuple[slice, ...]
    """The rows and columns of the padded kernel that are the Conv's own."""
    products: int
    """How many weights make one result."""
    attributes: dict[str, Any]


def _reshaped(editor: Editor, before: ir.Node, x: ir.Value, *shape: int) -> ir.Value:
    return editor.add(before, "Reshape", [x, np.array(shape)], shape=shape)


def _transposed(editor: Editor, before: ir.Node, x: ir.Value, order: Sequence[int]) -> ir.Value:
    shape = dims(x)
    assert shape is not None
    return editor.add(before, "Transpose", [x], shape=[shape[axis] for axis in order], perm=list(order))


def fold_stems(editor: Editor) -> None:
    """A stride-2 Conv on an image's few channels becomes a stride-1 Conv on its 2x2 blocks, with four times as many."""
    for node in editor.nodes("Conv"):
        shape, result = image_dims(node.inputs[0]), dims(node.outputs[0])
        if shape is None or result is None or not layers.has_weights(node) or layers.groups(node) > 1:
            continue
        batch, channels, height, width = shape
        plain = attribute(node, "strides") == [2, 2] and set(attribute(node, "dilations", [1])) == {1}
        quick = result[1] >= FEWEST_OUTPUTS and result[1] % OUTPUT_STEP == 0
        if not plain or not quick or channels >= INPUT_STEP or height % 2 or width % 2:
            continue
        weights, before = layers.weights(node), np.array(layers.padding(node, shape[2:])[:2])
        lead = before % 2
        window = (lead + weights.shape[2:] + 1) // 2
        before = (before + lead) // 2
        after = np.array(result[2:]) + window - 1 - (height // 2, width // 2) - before
        if after.min() < 0:
            continue
        own = tuple(map(slice, lead, lead + weights.shape[2:]))
        weights = np.pad(weights, [(0, 0), (0, 0), *zip(lead, 2 * window - lead - weights.shape[2:], strict=True)])
        weights = weights.reshape(-1, channels, window[0], 2, window[1], 2).transpose(0, 1, 3, 5, 2, 4)

        node.meta["unfolded"] = Unfolded(source(node), own, layers.weights(node)[0].size, attributes(node))
        # Each Transpose moves one axis, which the runtime does several times quicker than SpaceToDepth.
        x = _reshaped(editor, node, source(node), batch * channels, height // 2, 2, width)
        x = _transposed(editor, node, x, (0, 2, 1, 3))
        x = _reshaped(editor, node, x, batch, 2 * channels, height * width // 4, 2)
        x = _transposed(editor, node, x, (0, 2, 1, 3))
        x = _reshaped(editor, node, x, batch, height // 2, width // 2, 4 * channels)
        node.replace_input_with(0, _transposed(editor, node, x, CHANNELS_FIRST))
        editor.set_input(node, 1, weights.reshape(-1, 4 * channels, *window))
        node.attributes.clear()
        set_attributes(node, pads=[*before.tolist(), *after.tolist()])


def unfold_stems(editor: Editor, originals: Iterable[ir.Node]) -> None:
    """In a copy of their graph, restores those of these nodes that were folded. That is quicker in float."""
    stems = {node.name: node for node in originals if "unfolded" in node.meta}
    values = ir.convenience.create_value_mapping(editor.graph, include_subgraphs=False) if stems else {}
    for node in editor.nodes("Conv"):
        if folded := stems.get(node.name):
            stem: Unfolded = folded.meta["unfolded"]
            weights = layers.weights(folded)
            count, _, height, width = weights.shape
            weights = weights.reshape(count, -1, 2, 2, height, width).transpose(0, 1, 4, 2, 5, 3)
            weights = weights.reshape(count, -1, 2 * height, 2 * width)[:, :, stem.window[0], stem.window[1]]
            node.replace_input_with(0, values[name_of(stem.image)])
            editor.set_input(node, 1, np.ascontiguousarray(weights))
            node.attributes.clear()
            node.attributes.update(stem.attributes)


def resizes_to_gathers(editor: Editor, among: Collection[ir.Node]) -> None:
    """Nearest-neighbour enlargement by whole factors copies all of a pixel's channels at once, not byte by byte."""
    for node in editor.nodes("Resize"):
        shape, result = image_dims(node.inputs[0]), dims(node.outputs[0])
        if node not in among or shape is None or result is None or shape[:2] != result[:2] or not _repeats(node):
            continue
        if result[2] % shape[2] or result[3] % shape[3] or result == shape:
            continue
        x = _transposed(editor, node, source(node), CHANNELS_LAST)
        for axis, rows in ((2, shape[2]), (1, result[2])):
            picks = np.arange(shape[axis + 1], dtype=np.int32).repeat(result[axis + 1] // shape[axis + 1])
            x = editor.add(node, "Gather", [x, picks], shape=(shape[0], rows, result[3], shape[1]), axis=axis)
        editor.replace(node.outputs[0], _transposed(editor, node, x, CHANNELS_FIRST))


def _repeats(node: ir.Node) -> bool:
    rule = (
        attribute(node, "coordinate_transformation_mode", "half_pixel"),
        attribute(node, "nearest_mode", "round_prefer_floor"),
    )
    centred = rule[0] in ("half_pixel", "pytorch_half_pixel") and rule[1].startswith("round")
    scales = constant(operand(node, 2))
    whole = scales is None or not (scales % 1).any()
    return attribute(node, "mode", "nearest") == "nearest" and whole and (centred or rule == ("asymmetric", "floor"))


def pointwise_convs_to_gemms(editor: Editor, among: Collection[ir.Node]) -> None:
    """An integer Gemm can give floats, where an integer Conv must round its result."""
    for node in editor.nodes("Conv"):
        shape = image_dims(node.inputs[0])
        if node not in among or shape is None or not layers.has_weights(node):
            continue
        weights = layers.weights(node)
        unstrided = set(attribute(node, "strides", [1])) == {1} and not any(layers.padding(node, shape[2:]))
        if weights.shape[1:] != (shape[1], 1, 1) or not unstrided or len(weights) < FEWEST_OUTPUTS:
            continue
        batch, channels, height, width = shape
        x = _transposed(editor, node, source(node), CHANNELS_LAST)
        x = _reshaped(editor, node, x, batch * height * width, channels)
        operands = x, weights[:, :, 0, 0].T, layers.bias(node)
        rows = editor.add(node, "Gemm", operands, shape=(batch * height * width, len(weights)))
        producer(rows).name, node.name = node.name, None
        x = _reshaped(editor, node, rows, batch, height, width, len(weights))
        editor.replace(node.outputs[0], _transposed(editor, node, x, CHANNELS_FIRST))
