"""The differences between the project's model and its rebuild, in the order that the graph computes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.lib.step.files import write_json
from stages.lib.step.job import Job

MODEL_FIELDS = ("ir_version", "opset_imports", "producer_name", "producer_version", "doc_string", "metadata_props")


def main(job: Job) -> None:
    models = []
    for side in ("project", "rebuild"):
        try:
            models.append(io.load(Path(job.settings[side])))
        except UserError:
            write_json(job.out_file("verify.json"), [f"the {side}'s file is not a whole ONNX model"])
            return
    write_json(job.out_file("verify.json"), list(model_differences(*models)))


def model_differences(old: ir.Model, new: ir.Model) -> Iterator[str]:
    yield from _graph_differences(old.graph, new.graph)
    for field in MODEL_FIELDS:
        yield from _changed(field, getattr(old, field), getattr(new, field))


def _graph_differences(old: ir.Graph, new: ir.Graph) -> Iterator[str]:
    old_nodes, new_nodes = _by_name(old), _by_name(new)
    compared = set()
    for name, node in old_nodes.items():
        if name not in new_nodes:
            yield f"node {name!r} ({node.op_type}) is only in the project"
            continue
        yield from _node_differences(f"node {name!r} ({node.op_type})", node, new_nodes[name])
        for weight in _names(node.inputs):
            if weight in old.initializers and weight in new.initializers and weight not in compared:
                compared.add(weight)
                tensors = (graph.initializers[weight].const_value for graph in (old, new))
                yield from _tensor_differences(f"tensor {weight!r}, read by node {name!r}", *tensors)
    for name, node in new_nodes.items():
        if name not in old_nodes:
            yield f"node {name!r} ({node.op_type}) is only in the rebuild"
    for kind, before, after in (("nodes", old_nodes, new_nodes), ("tensors", old.initializers, new.initializers)):
        if set(before) == set(after) and list(before) != list(after):
            first = next(name for name, other in zip(before, after, strict=True) if name != other)
            yield f"the same {kind} in another order, from {first!r} on"
    yield from _changed("the graph's inputs", _names(old.inputs), _names(new.inputs))
    yield from _changed("the graph's outputs", _names(old.outputs), _names(new.outputs))


def _by_name(graph: ir.Graph) -> dict[str, ir.Node]:
    """An imported file may have unnamed nodes, which their first output then stands for."""
    return {node.name or f"-> {node.outputs[0].name}": node for node in graph}


def _node_differences(label: str, old: ir.Node, new: ir.Node) -> Iterator[str]:
    yield from _changed(f"{label}, operator", old.op_identifier(), new.op_identifier())
    yield from _changed(f"{label}, inputs", _names(old.inputs), _names(new.inputs))
    yield from _changed(f"{label}, outputs", _names(old.outputs), _names(new.outputs))
    for name in {**old.attributes, **new.attributes}:
        before, after = (node.attributes[name].value if name in node.attributes else None for node in (old, new))
        if isinstance(before, ir.Graph) and isinstance(after, ir.Graph):
            yield from (f"{label}, in {name}: {text}" for text in _graph_differences(before, after))
        elif isinstance(before, ir.TensorProtocol) and isinstance(after, ir.TensorProtocol):
            yield from _tensor_differences(f"{label}, attribute {name}", before, after)
        else:
            yield from _changed(f"{label}, attribute {name}", before, after)


def _tensor_differences(label: str, old: Any, new: Any) -> Iterator[str]:
    before, after = old.numpy(), new.numpy()
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        yield from _changed(label, f"{before.dtype}{list(before.shape)}", f"{after.dtype}{list(after.shape)}")
    elif before.tobytes() != after.tobytes():
        rows = [np.frombuffer(array.tobytes(), np.uint8).reshape(array.size, -1) for array in (before, after)]
        unequal = np.flatnonzero((rows[0] != rows[1]).any(axis=1))
        where = f"{label}: {len(unequal):,} of {before.size:,} values differ, first [{unequal[0]}]"
        yield f"{where}: {before.flat[unequal[0]]!s} in the project, {after.flat[unequal[0]]!s} in the rebuild"


def _names(values: Sequence[ir.Value | None]) -> list[str]:
    return [(value.name or "") if value else "" for value in values]


def _changed(label: str, old: object, new: object) -> Iterator[str]:
    if repr(old) != repr(new):
        yield f"{label}: {old} in the project, {new} in the rebuild"
