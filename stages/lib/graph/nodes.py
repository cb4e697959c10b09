"""Reading a graph: a node's inputs and attributes, a tensor's constants, shape and readers, and what leads to what.

A node with subgraphs also reads whatever they read from outside.
"""

import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The values of an initializer or of a Constant node's result."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def source(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return dict(node.attributes)


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: attribute(node, name) for name in node.attributes}


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def integers(node: ir.Node, index: int, default: Sequence[int] = ()) -> list[int]:
    """An input that is known to be constant, or the default where it is absent."""
    values = constant(operand(node, index))
    return list(default) if values is None else [int(item) for item in values.reshape(-1)]


def has_constants(node: ir.Node, start: int = 1) -> bool:
    """Whether every input from `start` on is constant or absent."""
    return all(value is None or ir.convenience.get_const_tensor(value) is not None for value in node.inputs[start:])


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes of a Reduce operator, in any version. Empty only if it is to reduce nothing."""
    rank = len(shape(source(node)))
    axes = attribute(node, "axes") or integers(node, 1)
    if not axes and not attribute(node, "noop_with_empty_axes", 0):
        return list(range(rank))
    return sorted({axis % rank for axis in axes})


def kind(node: ir.Node | None) -> str:
    """The operator, or '' for one outside the standard."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def dims(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape, if all of it is known."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


def is_static(value: ir.Value) -> bool:
    """Whether its type and all of its shape are known."""
    return value.dtype is not None and dims(value) is not None


def shape(value: ir.Value) -> list[int]:
    """The shape of a tensor that is known to be static."""
    assert value.shape is not None
    return list(value.shape.numpy())


def dtype(value: ir.Value) -> np.dtype:
    assert value.dtype is not None
    return value.dtype.numpy()


def is_activation(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT and ir.convenience.get_const_tensor(value) is None


def float_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and is_activation(value)]


def escapes(value: ir.Value) -> bool:
    """Whether the caller, or the body of an If or Loop, reads it."""
    return value.is_graph_output() or any(node.graph is not value.graph for node in value.consumers())


def sole_reader(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    return uses[0].node if len(uses) == 1 and not escapes(value) else None


def split_constant(node: ir.Node) -> tuple[ir.Value, np.ndarray] | None:
    """The activation and the constant of a two-input operator, in either order."""
    for first, second in ((0, 1), (1, 0)):
        if is_activation(operand(node, first)) and (array := constant(operand(node, second))) is not None:
            return source(node, first), array
    return None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def image_dims(value: ir.Value | None) -> tuple[int, ...] | None:
    shape = dims(value)
    return shape if is_activation(value) and shape is not None and len(shape) == 4 and all(shape) else None


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def reads(node: ir.Node) -> list[ir.Value]:
    """The values of the node's own graph, or of those around it, that it needs."""
    values = operands(node)
    for graph in subgraphs(node):
        own = {*graph.inputs, *graph.initializers.values(), *(value for inner in graph for value in inner.outputs)}
        used = [*(value for inner in graph for value in reads(inner)), *graph.outputs]
        values += [value for value in used if value not in own]
    return list(dict.fromkeys(values))


def activations(node: ir.Node) -> list[ir.Value]:
    """The values that the node reads, apart from weights."""
    return [value for value in reads(node) if not value.is_initializer()]


def ancestors(values: Iterable[ir.Value], stop: Collection[ir.Value] = ()) -> set[ir.Node]:
    """The nodes that compute `values` when those in `stop` are given."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and node not in found and value not in stop:
            found.add(node)
            pending += reads(node)
    return found


def descendants(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes that depend on `values`. The graph must be in order."""
    reached, found = set(values), set()
    for node in graph:
        if not reached.isdisjoint(reads(node)):
            found.add(node)
            reached.update(node.outputs)
    return found


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def shape_of(value: ir.Value) -> list[int | None] | None:
    """The sizes, with None for an open one. None in place of the list if even the rank is unknown."""
    if value.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else None for size in value.shape]


def open_dim(typical_size: int, value: ir.Value, axis: int) -> ir.SymbolicDim:
    """A dimension that `open_axes` keeps open. Its name is unique, and holds the size that it has for the samples."""
    return ir.SymbolicDim(f"typically_{typical_size}_{zlib.crc32(name_of(value).encode()):x}_{axis}")


def have_same_shape(first: ir.Value, second: ir.Value) -> bool:
    """An open dimension counts as the size that it has for the samples."""
    if first.shape is None or second.shape is None:
        return first.shape == second.shape
    return [_typical_size(dim) for dim in first.shape] == [_typical_size(dim) for dim in second.shape]


def typical_shape(value: ir.Value) -> list[int]:
    """For estimating work and memory, never for rewriting. A size that depends on the data counts as 1."""
    return [size if isinstance(size, int) and size >= 0 else 1 for size in map(_typical_size, value.shape or ())]


def _typical_size(dim: int | ir.SymbolicDim) -> int | ir.SymbolicDim:
    found = None if isinstance(dim, int) else re.match(r"typically_(\d+)_", dim.value or "")
    return int(found[1]) if found else dim


def elements(value: ir.Value) -> int:
    """How many values the tensor holds, at the size of the samples."""
    return math.prod(side or 1 for side in typical_shape(value))
