"""Questions about a graph's wiring. A node with subgraphs also reads whatever they read from outside."""

import re
import zlib
from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def reads(node: ir.Node) -> list[ir.Value]:
    """The values of the node's own graph, or of those around it, that it needs."""
    values = [value for value in node.inputs if value is not None]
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
