"""Rewrites a network's changes between channels-first and channels-last into those that OpenVINO makes for nothing.

Its Convs keep channels last in memory. It drops a Transpose next to one only if a Reshape stands on the other side, and
else copies the map twice. So what lies between two changes of layout is computed on rows: batch x pixels x channels.
"""

import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.nodes import (
    attribute,
    attributes,
    constant,
    dims,
    has_constants,
    kind,
    name_of,
    operands,
    producer,
    reduced_axes,
    shape,
    sole_reader,
    source,
)
from stages.lib.rewrite.decompose import ELEMENTWISE, REDUCTIONS
from stages.lib.rewrite.integer_forms import CHANNELS_FIRST, CHANNELS_LAST
from stages.lib.rewrite.passes import apply_rule

Order = tuple[int, ...]
"""The order of a map's axes that puts its channels last."""

_ROUNDING = ("QuantizeLinear", "DequantizeLinear")
_KEEPING_LAYOUT = {*ELEMENTWISE, *_ROUNDING, "Concat", "MaxPool", "AveragePool", "Resize"}
_AS_IT_IS = (0, 1, 2, 3)


def compute_on_rows(editor: Editor) -> None:
    for node in [node for node in editor.graph if kind(node) == "Transpose"]:
        if node.graph is not None:
            _transpose_as_map(editor, node)
    rule = _OnRows(_maps(editor.graph))
    for node in list(editor.graph):
        if node.graph is not None and len(node.outputs) == 1 and _is_map(node.outputs[0]):
            apply_rule(editor, rule, node)


def _is_map(value: ir.Value | None) -> bool:
    sizes = dims(value)
    return sizes is not None and len(sizes) == 4 and all(sizes) and constant(value) is None


def _transpose_as_map(editor: Editor, node: ir.Node) -> None:
    """A map that becomes tokens, or tokens that become a map, are transposed with height and width apart."""
    if attribute(node, "perm") != [0, 2, 1] or not (sizes := dims(source(node))):
        return
    before, after, build = source(node).producer(), sole_reader(node.outputs[0]), editor.before(node)
    made = after.outputs[0] if after is not None and kind(after) == "Reshape" else None
    taken = source(before) if before is not None and kind(before) == "Reshape" else None
    if made is not None and _is_map(made) and shape(made)[:2] == [sizes[0], sizes[2]]:
        tokens = build.reshape(source(node), [shape(made)[axis] for axis in CHANNELS_LAST])
        editor.replace(made, build.transpose(tokens, CHANNELS_FIRST))
    elif taken is not None and _is_map(taken) and shape(taken)[:2] == list(sizes[:2]):
        editor.replace(node.outputs[0], build.reshape(build.transpose(taken, CHANNELS_LAST), shape(node.outputs[0])))


def _maps(graph: ir.Graph) -> set[str]:
    """The tensors that lie in memory as a Conv's do. The heads of an attention are transposed alike, but do not."""
    found = [value for node in graph if kind(node) == "Conv" for value in (source(node), node.outputs[0])]
    seen = set(found)
    for value in found:
        for node in (value.producer(), *value.consumers()):
            if node is not None and kind(node) in _KEEPING_LAYOUT:
                found += (new := {*filter(_is_map, (*operands(node), *node.outputs))} - seen)
                seen |= new
    return {*map(name_of, found)}


class _OnRows:
    """A rule that is shown the nodes in their order."""

    def __init__(self, maps: set[str]) -> None:
        self._maps = maps
        self._known: dict[ir.Value, tuple[ir.Value, Order]] = {}
        """The rows that each map was made of."""

    def __call__(self, node: ir.Node, build: Builder) -> ir.Value | None:
        if not all((sizes := dims(value)) is not None and all(sizes) for value in operands(node)):
            return None
        result = node.outputs[0]
        if kind(node) == "Transpose":
            order = tuple(attribute(node, "perm", ()))
            if order == CHANNELS_LAST and source(node).name in self._maps:
                return self._as_map(self._rows(source(node), order, build), shape(result), _AS_IT_IS, build)
            if order == CHANNELS_FIRST and result.name in self._maps:
                return self._as_map(self._rows(source(node), _AS_IT_IS, build), shape(result), CHANNELS_LAST, build)
            return None
        leading = max(operands(node), key=lambda value: (math.prod(shape(value)), value in self._known), default=None)
        if (
            leading not in self._known
            or (rows := self._computed(node, order := self._known[leading][1], build)) is None
        ):
            return None
        producer(rows).name, node.name = node.name, None
        return self._as_map(rows, shape(result), order, build)

    def _computed(self, node: ir.Node, order: Order, build: Builder) -> ir.Value | None:
        op, x = kind(node), source(node)
        if op in REDUCTIONS and has_constants(node):
            axes = {order.index(axis) for axis in reduced_axes(node)}
            if axes and (1 in axes) == (2 in axes):
                return build.reduce(op, self._rows(x, order, build), sorted({axis - (axis > 1) for axis in axes}))
        elif op == "LayerNormalization" and order == _AS_IT_IS and attribute(node, "axis", -1) in (-1, 3):
            if all(len(shape(value)) == 1 for value in operands(node)[1:]):
                settings = attributes(node) | {"axis": -1}
                return build(op, self._rows(x, order, build), *node.inputs[1:], **settings)
        elif op in ELEMENTWISE or (op in _ROUNDING and not shape(source(node, 1))):
            pixels = {(1, 1), tuple(shape(node.outputs[0])[axis] for axis in order[1:3])}
            if all(tuple(_four_axes(value)[axis] for axis in order[1:3]) in pixels for value in operands(node)):
                inputs = [
                    value if value is None or shape(value) in ([], [1]) else self._rows(value, order, build)
                    for value in node.inputs
                ]
                return build(op, *inputs, **attributes(node))
        return None

    def _rows(self, value: ir.Value, order: Order, build: Builder) -> ir.Value:
        if value in self._known and self._known[value][1] == order:
            return self._known[value][0]
        batch, height, width, channels = (_four_axes(value)[axis] for axis in order)
        if height * width > 1:
            value = build.transpose(build.reshape(value, _four_axes(value)), order)
        return build.reshape(value, [batch, height * width, channels])

    def _as_map(self, rows: ir.Value, sizes: list[int], order: Order, build: Builder) -> ir.Value:
        result = build.transpose(build("Reshape", rows, [sizes[axis] for axis in order]), np.argsort(order).tolist())
        self._known[result] = rows, order
        return result


def _four_axes(value: ir.Value) -> list[int]:
    return [1] * (4 - len(shape(value))) + shape(value)
