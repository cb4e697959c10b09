"""Reading and changing a graph. A tensor's name stands for its values, since statistics are looked up by name."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from stages.lib.graph.walk import name_of


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def source(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return dict(node.attributes)


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def kind(node: ir.Node | None) -> str:
    """The operator, or '' for one outside the standard."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def dims(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape, if all of it is known."""
    if value is None or value.shape is None or not value.shape.is_static():
        return None
    return value.shape.numpy()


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


class Editor:
    """Changes one model in place. Passes leave the `frozen` nodes, which the user keeps in float, as they are."""

    def __init__(self, model: ir.Model, frozen: Collection[str] = ()) -> None:
        self.model = model
        self.graph = model.graph
        self.frozen = set(frozen)
        self.opset = model.opset_imports.get("", 13)
        self._taken = {name_of(value) for value in self.graph.inputs}
        for graph in model.graphs():
            self._taken.update(graph.initializers)
            self._taken.update(map(name_of, graph), (name_of(value) for node in graph for value in node.outputs))
        self._counts: dict[str, int] = {}

    def nodes(self, *kinds: str) -> list[ir.Node]:
        return [node for node in self.graph if self.is_free(node, *kinds)]

    def is_free(self, node: ir.Node | None, *kinds: str) -> bool:
        return node is not None and node.graph is self.graph and kind(node) in kinds and node.name not in self.frozen

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def store(self, array: Any, stem: str = "const") -> ir.Value:
        name = self.fresh(stem)
        tensor = ir.tensor(np.array(array, order="C"), name=name)
        value = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def set_input(self, node: ir.Node, index: int, array: np.ndarray) -> None:
        """Always a new float initializer: other nodes may share the old one."""
        old = operand(node, index)
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        stem = name_of(old) if old is not None else f"{node.name}.{index}"
        node.replace_input_with(index, self.store(array.astype(np.float32), stem))
        if old is not None and old.is_initializer() and not old.uses() and not old.is_graph_output():
            self.graph.initializers.pop(name_of(old), None)

    def add(
        self,
        before: ir.Node | None,
        op_type: str,
        inputs: Sequence[ir.Value | np.ndarray | np.generic | None],
        *,
        name: str = "",
        shape: Sequence[int] | None = None,
        dtype: ir.DataType | None = ir.DataType.FLOAT,
        **attributes: Any,
    ) -> ir.Value:
        """Inserts a node, or with no `before` appends it, and returns its output."""
        values = [self.store(item) if isinstance(item, np.ndarray | np.generic) else item for item in inputs]
        name = self.fresh(name or op_type)
        output = ir.val(self.fresh(f"{name}:0"), dtype, shape)
        node = ir.node(op_type, values, attributes, outputs=[output], name=name)
        if before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(before, node)
        return output

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the readers and the name of `old`, whose node goes once nothing reads it."""
        name, old.name = old.name, self.fresh("replaced")
        new.name, new.type, new.shape = name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.drop_unread(old.producer())

    def drop_unread(self, node: ir.Node | None) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            if node is None or node.graph is not self.graph:
                continue
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                pending += [value.producer() for value in node.inputs if value is not None]
                self.graph.remove(node, safe=True)

    def renew(self, value: ir.Value) -> None:
        """Marks a tensor whose values have changed, so that it is measured again."""
        value.name = self.fresh(f"{value.name}'")

    def tidy(self) -> None:
        RemoveUnusedNodesPass()(self.model)


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node
