"""Chains of operators that only rearrange a map before a Conv reads it, which the Conv's weights can do for nothing."""

import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Editor, extract, set_attributes
from stages.lib.graph.nodes import (
    attribute,
    dims,
    escapes,
    float_inputs,
    has_constants,
    image_dims,
    kind,
    name_of,
    operands,
    shape,
    source,
)
from stages.lib.graph.runtime import Session

_MOVES = ("Concat", "Gather", "Reshape", "Slice", "SpaceToDepth", "Split", "Transpose")
# Positions travel through the chain as float32, which holds whole numbers up to here.
_MOST_VALUES = 1 << 24
# Integer kernels and NPUs are quick only up to this stride.
_LONGEST_STRIDE = 2


def fold_shuffles_into_convs(editor: Editor) -> None:
    """A Conv on blocks of pixels, as after YOLO's Focus, is a Conv with a wider window and stride on the map itself.

    With blocks of one pixel, the chain only reorders channels, such as from RGB to BGR.
    """
    for conv in editor.nodes("Conv"):
        plain = layers.groups(conv) == 1 and set(attribute(conv, "dilations", [1])) == {1}
        if plain and layers.has_weights(conv) and (chain := _chain_before(editor, conv)):
            nodes, origin = chain
            block = [
                max(side // count, 1) for side, count in zip(shape(origin)[2:], shape(source(conv))[2:], strict=True)
            ]
            strides = np.multiply(attribute(conv, "strides", 1), block).tolist()
            if max(strides) > _LONGEST_STRIDE:
                continue
            moving = Session(extract(editor.model, nodes, [origin], [source(conv)]), optimize=False)
            if (order := _order_of_channels(moving, origin, block)) is not None:
                _widen(editor, conv, order, block)
                set_attributes(conv, strides=strides)
                conv.replace_input_with(0, origin)
                editor.drop_unread(*nodes)


def _chain_before(editor: Editor, conv: ir.Node) -> tuple[set[ir.Node], ir.Value] | None:
    """The nodes that move values for this Conv alone, and the one map of the same size that they all come from."""
    nodes, pending = {conv}, [source(conv)]
    for value in pending:
        node = value.producer()
        if node is not None and node not in nodes and _only_moves(editor, node, nodes):
            nodes.add(node)
            pending += float_inputs(node)
    origin, *others = {value for value in pending if value.producer() not in nodes}
    sizes = image_dims(origin), image_dims(source(conv))
    if others or len(nodes) == 1 or sizes[0] is None or sizes[1] is None:
        return None
    return (nodes - {conv}, origin) if math.prod(sizes[0]) == math.prod(sizes[1]) <= _MOST_VALUES else None


def _only_moves(editor: Editor, node: ir.Node, readers: set[ir.Node]) -> bool:
    """A Transpose of a map is left, since it changes the layout."""
    if not editor.is_free(node, *_MOVES) or (kind(node) == "Transpose" and image_dims(source(node))):
        return False
    moved = operands(node) if kind(node) == "Concat" else [source(node)]
    known = float_inputs(node) == moved and has_constants(node, len(moved)) and all(map(dims, moved))
    return known and all(readers.issuperset(value.consumers()) and not escapes(value) for value in node.outputs)


def _order_of_channels(moving: Session, origin: ir.Value, block: list[int]) -> np.ndarray | None:
    """For each channel and each pixel of a block, the channel that it is moved to. None if it moves in another way."""
    batch, channels, height, width = shape(origin)
    positions = np.arange(batch * channels * height * width, dtype=np.float32).reshape(shape(origin))
    (moved,) = moving.run({name_of(origin): positions}).values()
    if height % block[0] or width % block[1]:
        return None
    blocks = positions.reshape(batch, channels, height // block[0], block[0], width // block[1], block[1])
    planes = blocks.transpose(0, 1, 3, 5, 2, 4).reshape(batch, -1, height // block[0], width // block[1])
    order = np.argsort(moved[0, :, 0, 0])
    return order if np.array_equal(moved[:, order], planes) else None


def _widen(editor: Editor, conv: ir.Node, order: np.ndarray, block: list[int]) -> None:
    weights, pads = layers.weights(conv), layers.padding(conv, shape(source(conv))[2:])
    wide = weights[:, order].reshape(len(weights), -1, *block, *weights.shape[2:]).transpose(0, 1, 4, 2, 5, 3)
    editor.set_input(conv, 1, wide.reshape(len(weights), -1, *np.multiply(weights.shape[2:], block)))
    set_attributes(conv, pads=np.multiply(pads, block * 2).tolist(), auto_pad=None, kernel_shape=None)
