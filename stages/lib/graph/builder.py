"""Adds new nodes through an `Editor` and infers their shapes. The graph's own shapes must all be known."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import constant, dtype, is_static, operands, shape, source

Operand = ir.Value | np.ndarray | Sequence[int] | float | None
Patch = Callable[[ir.Node, "Builder"], ir.Value | Sequence[ir.Value] | None]
"""Returns the values that replace the node's outputs, or None to keep the node, perhaps with other attributes."""

# Shape inference reads only shapes, axes and the like, so weights need not be serialised for it.
SMALL = 64


def origin_of(node: ir.Node) -> str:
    """The name of the user's node that this one stands for."""
    return str(node.meta.get("origin", node.name))


class Builder:
    """Adds nodes, inferring the shape and type of each, before `anchor` or else at the end of the graph."""

    def __init__(self, editor: Editor, anchor: ir.Node | None = None, label: str = "") -> None:
        self.editor, self.anchor = editor, anchor
        self.label = label or (origin_of(anchor) if anchor is not None else "")
        self.opset = editor.opset
        self.added: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> Sequence[ir.Value]:
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        node = ir.node(op_type, values, attributes, num_outputs=count, name=self._name())
        node.meta["origin"] = self.label
        for output in node.outputs:
            output.name = self._name()
        self._infer(node)
        self.editor.insert(self.anchor, node)
        self.added.append(node)
        return node.outputs

    def constant(self, content: np.ndarray | Sequence[int] | float) -> ir.Value:
        """A list becomes int64, as shapes and axes need, and a Python number becomes float32."""
        if not isinstance(content, np.ndarray):
            content = np.array(content, np.int64 if isinstance(content, Sequence) else np.float32)
        return self.editor.store(content, f"{self.label}/edgekiln")

    def reshape(self, value: ir.Value, dims: Sequence[int]) -> ir.Value:
        while (producer := value.producer()) and producer.op_type == "Reshape" and is_static(source(producer)):
            value = source(producer)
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
        return self.editor.fresh(f"{self.label}/edgekiln")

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
