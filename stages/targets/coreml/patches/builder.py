"""What a patch reads a node with, and writes its replacement with."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

Operand = ir.Value | np.ndarray | Sequence[int] | float | None
Patch = Callable[[ir.Node, "Builder"], ir.Value | Sequence[ir.Value] | None]
"""Returns what stands for the node's outputs, or None to keep the node, perhaps with other attributes."""

# Shape inference reads only shapes, axes and the like, so weights need not be serialised for it.
SMALL = 64


def is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.dtype is not None and value.shape.is_static()


def shape(value: ir.Value) -> list[int]:
    assert value.shape is not None
    return list(value.shape.numpy())


def dtype(value: ir.Value) -> np.dtype:
    assert value.dtype is not None
    return value.dtype.numpy()


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def constant(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def integers(node: ir.Node, index: int, default: Sequence[int] = ()) -> list[int]:
    """An input that is known to be constant, or the default where it is absent."""
    values = constant(optional(node, index))
    return list(default) if values is None else [int(item) for item in values.reshape(-1)]


def has_constants(node: ir.Node, start: int = 1) -> bool:
    """Whether every input from `start` on is constant or absent."""
    return all(value is None or value.const_value is not None for value in node.inputs[start:])


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple) else value


def set_attributes(node: ir.Node, **values: Any) -> None:
    """None removes one."""
    for name, value in values.items():
        if value is None:
            node.attributes.pop(name, None)
        else:
            node.attributes[name] = ir.convenience.convert_attribute(name, value)


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes of a Reduce op, in any version. Empty only if the op is to reduce nothing."""
    rank = len(shape(operand(node, 0)))
    axes = attribute(node, "axes") or integers(node, 1)
    if not axes and not attribute(node, "noop_with_empty_axes", 0):
        return list(range(rank))
    return sorted({axis % rank for axis in axes})


def source_of(node: ir.Node) -> str:
    """The name of the user's node that this one stands for."""
    return str(node.meta.get("source", node.name))


class Builder:
    """Adds nodes, each with its shape and type, before `anchor` or else at the end of the graph."""

    def __init__(self, graph: ir.Graph, anchor: ir.Node | None = None, label: str = "") -> None:
        self.graph, self.anchor = graph, anchor
        self.label = label or (source_of(anchor) if anchor is not None else "")
        self.opset = graph.opset_imports[""]
        self.added: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        node = ir.node(op_type, values, attributes, num_outputs=count, name=self._name())
        node.meta["source"] = self.label
        for output in node.outputs:
            output.name = self._name()
        self._infer(node)
        if self.anchor is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.anchor, node)
        self.added.append(node)
        return node.outputs

    def constant(self, content: np.ndarray | Sequence[int] | float) -> ir.Value:
        """A list is of int64, as shapes and axes are, and a Python number is a float32."""
        if not isinstance(content, np.ndarray):
            content = np.array(content, np.int64 if isinstance(content, Sequence) else np.float32)
        tensor = ir.tensor(np.asarray(content, order="C"), name=self._name())
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), const_value=tensor)
        value.shape = ir.Shape(content.shape)
        self.graph.register_initializer(value)
        return value

    def reshape(self, value: ir.Value, dims: Sequence[int]) -> ir.Value:
        while (producer := value.producer()) and producer.op_type == "Reshape" and is_static(operand(producer, 0)):
            value = operand(producer, 0)
        if shape(value) == list(dims):
            return value
        content = constant(value)
        return self("Reshape", value, list(dims)) if content is None else self.constant(content.reshape(dims))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if list(order) == sorted(order):
            return value
        content = constant(value)
        if content is None:
            return self("Transpose", value, perm=list(order))
        return self.constant(content.transpose(order))

    def slice(self, value: ir.Value, axis: int, start: int, stop: int) -> ir.Value:
        return value if (start, stop) == (0, shape(value)[axis]) else self("Slice", value, [start], [stop], [axis])

    def reduce(self, op_type: str, value: ir.Value, axes: Sequence[int], keepdims: int = 1) -> ir.Value:
        if self.opset >= 18 or op_type == "ReduceSum":
            return self(op_type, value, list(axes), keepdims=keepdims)
        return self(op_type, value, axes=list(axes), keepdims=keepdims)

    def cast(self, value: ir.Value, to: np.dtype | type) -> ir.Value:
        if dtype(value) == to:
            return value
        content = constant(value)
        if content is None:
            return self("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(to))))
        return self.constant(content.astype(to))

    def _name(self) -> str:
        count = self.graph.meta["added"] = self.graph.meta.get("added", 0) + 1
        return f"{self.label}/edgekiln_{count}"

    def _infer(self, node: ir.Node) -> None:
        types, data = {}, {}
        for value in operands(node):
            assert value.name and value.dtype is not None
            types[value.name] = onnx.helper.make_tensor_type_proto(int(value.dtype), shape(value))
            if value.const_value is not None and value.const_value.size <= SMALL:
                data[value.name] = ir.serde.serialize_tensor(value.const_value)
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        for output in node.outputs:
            output.type = ir.serde.deserialize_type_proto_for_type(inferred[str(output.name)])
            output.shape = ir.serde.deserialize_type_proto_for_shape(inferred[str(output.name)])
