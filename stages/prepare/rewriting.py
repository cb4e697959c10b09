"""Replaces a node with standard operators, in any graph of the model and whether or not its shapes are known."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Operand
from stages.lib.graph.editing import Editor, redirect
from stages.lib.graph.layers import LAYER_KINDS
from stages.lib.graph.walk import name_of
from stages.prepare.naming import Aliases

Rule = Callable[[ir.Node, "Writer"], ir.Value | Sequence[ir.Value | None] | None]
"""Returns the values that replace the node's outputs, or None to keep the node."""


class Writer:
    """Adds nodes before `node`. A list is a constant of int64, and a number is one of the node's float type."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor, self._node = editor, node
        self.opset = editor.opset
        self.added: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        values = [item if item is None or isinstance(item, ir.Value) else self._constant(item) for item in inputs]
        name = self._editor.fresh(f"{self._node.name}/{op_type}")
        output = ir.Value(name=self._editor.fresh(f"{name}:0"))
        self.added.append(ir.node(op_type, values, attributes, outputs=[output], name=name))
        self._node.prepend(self.added[-1])
        return output

    def mean(self, value: ir.Value, axes: list[int]) -> ir.Value:
        return self("ReduceMean", value, axes) if self.opset >= 18 else self("ReduceMean", value, axes=axes)

    def add(self, value: ir.Value, bias: ir.Value | None) -> ir.Value:
        return value if bias is None else self("Add", value, bias)

    def _constant(self, content: np.ndarray | Sequence[int] | float) -> ir.Value:
        if not isinstance(content, np.ndarray):
            is_double = any(value and value.dtype == ir.DataType.DOUBLE for value in self._node.inputs[:1])
            content = np.array(content, "int64" if isinstance(content, Sequence) else "f8" if is_double else "f4")
        return self._editor.store(content, f"{self._node.name}/constant")


def rewrite(model: ir.Model, rules: Mapping[tuple[str, str], Rule]) -> Aliases:
    """Applies `rules`, keyed by domain and operator. Tensors keep their names, and a node's name becomes an alias."""
    editor, aliases = Editor(model), {}
    for node in list(model.graph.all_nodes()):
        if (rule := rules.get((node.domain, node.op_type))) is None:
            continue
        write = Writer(editor, node)
        if (result := rule(node, write)) is None:
            continue
        for old, new in zip(node.outputs, [result] if isinstance(result, ir.Value) else result, strict=False):
            if new is not None and old.name:
                new.name, new.type, new.shape = old.name, old.type, old.shape
                redirect(old, new)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        main = next((part for part in write.added if part.op_type in LAYER_KINDS), write.added[-1])
        main.name = node.name
        aliases[name_of(node)] = [name_of(part) for part in write.added]
    if aliases:
        editor.tidy()
    return aliases


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
