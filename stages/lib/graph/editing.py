"""Changes a graph. Statistics are looked up by tensor name, so a tensor whose values change must get a new name."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from stages.lib.graph.nodes import kind, operand
from stages.lib.graph.walk import name_of


def set_attributes(node: ir.Node, **values: Any) -> None:
    """None removes an attribute."""
    for name, value in values.items():
        if value is None:
            node.attributes.pop(name, None)
        else:
            node.attributes[name] = ir.convenience.convert_attribute(name, value)


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Makes every reader of `old` read `new`, the graph's outputs included."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)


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
        """A name that no node or tensor has."""
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def store(self, array: Any, stem: str = "const") -> ir.Value:
        return self._initializer(self.fresh(stem), array)

    def _initializer(self, name: str, array: Any) -> ir.Value:
        tensor = ir.tensor(np.array(array, order="C"), name=name)
        value = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def set_input(self, node: ir.Node, index: int, array: np.ndarray) -> None:
        """Stores the array as a new float initializer, since other nodes may share the old one."""
        old = operand(node, index)
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        stem = name_of(old) if old is not None else f"{node.name}.{index}"
        new = self.store(array.astype(np.float32), stem)
        new.meta["original"] = stem if old is None else old.meta.get("original", stem)
        node.replace_input_with(index, new)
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
        self.insert(before, ir.node(op_type, values, attributes, outputs=[output], name=name))
        return output

    def insert(self, before: ir.Node | None, node: ir.Node) -> None:
        if before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(before, node)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes over the readers and the name of `old`. The old node is removed once nothing reads it."""
        name, old.name = old.name, self.fresh("replaced")
        new.name, new.type, new.shape = name, old.type, old.shape
        redirect(old, new)
        self.drop_unread(old.producer())

    def replace_node(self, node: ir.Node, values: Sequence[ir.Value]) -> None:
        """The readers of the node's outputs read `values`, which keep their own names, and the node is removed."""
        for old, new in zip(node.outputs, values, strict=False):
            redirect(old, new)
        self.graph.remove(node, safe=True)

    def replace_with_constant(self, old: ir.Value, array: np.ndarray) -> None:
        """An initializer takes the readers and the name of `old`. Its node stays until `tidy`."""
        old.replace_all_uses_with(self._initializer(name_of(old), array))

    def replace_with_identity(self, before: ir.Node | None, old: ir.Value, new: ir.Value, name: str | None) -> None:
        """An Identity of `new` takes the readers and the name of `old`.

        Both tensors then have that name, so the caller renames `old` or removes its node.
        """
        identity = ir.node("Identity", [None], outputs=[ir.Value(name=old.name, type=old.type)], name=name)
        self.insert(before, identity)
        redirect(old, identity.outputs[0])
        identity.replace_input_with(0, new)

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
        """Renames a tensor whose values have changed, so that its statistics are measured again."""
        value.meta.setdefault("original", value.name)
        value.name = self.fresh(f"{value.name}'")

    def tidy(self) -> None:
        RemoveUnusedNodesPass()(self.model)
