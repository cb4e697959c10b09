"""The one way to change a graph: an `Editor` for what is there, a `Builder` for new nodes, and typed notes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from stages.lib.graph.nodes import constant, dtype, is_static, kind, name_of, operand, operands, reads, shape, source

T = TypeVar("T")
Operand = ir.Value | np.ndarray | np.generic | Sequence[int] | float | None
Watch = Callable[[str, ir.Model], None]
"""Is shown the model after each change, with the name of the pass that made it."""

# Shape inference reads only shapes, axes and the like, so weights need not be serialised for it.
_SMALL = 64


class Note(Generic[T]):
    """What one pass tells a later one about a node or a tensor. A copy of the graph keeps it, and a file does not."""

    def __init__(self, name: str) -> None:
        self._key = f"edgekiln.{name}"

    def of(self, item: ir.Node | ir.Value) -> T | None:
        return item.meta.get(self._key)

    def set(self, item: ir.Node | ir.Value, content: T | None) -> None:
        item.meta[self._key] = content


ORIGIN, _SOURCE_NAME = Note[str]("origin"), Note[str]("source name")


def origin_of(node: ir.Node) -> str:
    """The name of the user's node that this one is a part of."""
    return ORIGIN.of(node) or name_of(node)


def source_name(value: ir.Value) -> str:
    """The name that a viewer shows in the source, for a tensor that was renamed when it was rescaled."""
    return _SOURCE_NAME.of(value) or name_of(value)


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
    """Changes one model in place. Passes leave the `frozen` nodes, which the user keeps in float, as they are.

    Statistics are looked up by tensor name, so a tensor whose values change must get a new name: see `renew`.
    """

    def __init__(self, model: ir.Model, frozen: Collection[str] = (), watch: Watch | None = None) -> None:
        self.frozen, self.watch = set(frozen), watch
        self.take(model)

    def take(self, model: ir.Model) -> None:
        """Goes on with this model, for a pass that has to make a new one."""
        self.model, self.graph = model, model.graph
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

    def before(self, node: ir.Node | None) -> "Builder":
        """Adds nodes before this one, or with None at the end of the graph."""
        return Builder(self, node)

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
        array = np.array(array, order="C")
        # `ir.tensor` takes any kind of array, and is ten times slower.
        tensor = ir.Tensor(array, name=name) if array.dtype.kind in "fiub" else ir.tensor(array, name=name)
        value = ir.Value(name=name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def set_input(self, node: ir.Node, index: int, array: np.ndarray) -> None:
        """Stores the array as a new float initializer, since other nodes may share the old one."""
        old = operand(node, index)
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        stem = name_of(old) if old is not None else f"{node.name}.{index}"
        new = self.store(array.astype(np.float32), stem)
        _SOURCE_NAME.set(new, stem if old is None else source_name(old))
        node.replace_input_with(index, new)
        if old is not None and old.is_initializer() and not old.uses() and not old.is_graph_output():
            self.graph.initializers.pop(name_of(old), None)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes over the readers and the name of `old`. The old node is removed once nothing reads it."""
        self.hand_over(old, new)
        redirect(old, new)
        self.drop_unread(old.producer())

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the name of `old`, and what is known of its type and shape."""
        new.name, old.name = old.name, self.fresh("replaced")
        new.type, new.shape = old.type or new.type, new.shape if old.shape is None else old.shape

    def replace_with_constant(self, old: ir.Value, array: np.ndarray) -> None:
        """An initializer takes the readers and the name of `old`. Its node stays until `tidy`."""
        old.replace_all_uses_with(self._initializer(name_of(old), array))

    def replace_with_identity(self, before: ir.Node | None, old: ir.Value, new: ir.Value, name: str | None) -> None:
        """An Identity of `new` takes the readers and the name of `old`.

        Both tensors then have that name, so the caller renames `old` or removes its node.
        """
        identity = ir.node("Identity", [None], outputs=[ir.Value(name=old.name, type=old.type)], name=name)
        self.before(before).insert(identity)
        redirect(old, identity.outputs[0])
        identity.replace_input_with(0, new)

    def drop_unread(self, *nodes: ir.Node | None) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node is None or node.graph is not self.graph:
                continue
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                pending += [value.producer() for value in node.inputs if value is not None]
                self.graph.remove(node, safe=True)

    def renew(self, value: ir.Value) -> None:
        """Renames a tensor whose values have changed, so that its statistics are measured again."""
        _SOURCE_NAME.set(value, source_name(value))
        value.name = self.fresh(f"{value.name}'")

    def tidy(self) -> None:
        RemoveUnusedNodesPass()(self.model)


class Builder:
    """`build("Relu", x)` adds a node before `anchor`, or else at the end of the graph, and returns its result.

    Types and shapes are inferred as far as those of the inputs are known. With a `label`, the nodes are parts of the
    user's node of that name, and are named after it. Without one they get short names, which make a smaller file.
    """

    def __init__(self, editor: Editor, anchor: ir.Node | None = None, label: str = "") -> None:
        self.editor, self.anchor, self.label = editor, anchor, label
        self.opset = editor.opset
        self.added: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(
        self, count: int, op_type: str, *inputs: Operand, name: str = "", domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        name = self.editor.fresh(name or (f"{self.label}/{op_type}" if self.label else op_type))
        outputs = [ir.Value(name=self.editor.fresh(f"{name}:{index}")) for index in range(count)]
        node = ir.node(op_type, values, attributes, domain=domain, outputs=outputs, name=name)
        if self.label:
            ORIGIN.set(node, self.label)
        self._infer(node)
        self.insert(node)
        return outputs

    def insert(self, node: ir.Node) -> None:
        if self.anchor is None:
            self.editor.graph.append(node)
        else:
            self.anchor.prepend(node)
        self.added.append(node)

    def constant(self, content: np.ndarray | np.generic | Sequence[int] | float) -> ir.Value:
        """A list becomes int64, as shapes and axes need, and a Python number becomes a float like the anchor's."""
        if not isinstance(content, np.ndarray | np.generic):
            first = None if self.anchor is None else operand(self.anchor, 0)
            is_double = first is not None and first.dtype == ir.DataType.DOUBLE
            content = np.array(content, "int64" if isinstance(content, Sequence) else "f8" if is_double else "f4")
        return self.editor.store(content, f"{self.label}/constant" if self.label else "const")

    def biased(self, value: ir.Value, bias: ir.Value | None) -> ir.Value:
        return value if bias is None else self("Add", value, bias)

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
        settings = {} if keepdims else {"keepdims": 0}
        if self.opset >= 18 or op_type == "ReduceSum":
            return self(op_type, value, list(axes), **settings)
        return self(op_type, value, axes=list(axes), **settings)

    def cast(self, value: ir.Value, to: np.dtype | type) -> ir.Value:
        if dtype(value) == to:
            return value
        content = constant(value)
        if content is None:
            return self("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(to))))
        return self.constant(content.astype(to))

    def _infer(self, node: ir.Node) -> None:
        values = operands(node)
        if node.domain or not all(isinstance(value.type, ir.TensorType) for value in values):
            return
        types, data = {}, {}
        for value in values:
            sizes = (
                None if value.shape is None else [size if isinstance(size, int) else size.value for size in value.shape]
            )
            types[name_of(value)] = onnx.helper.make_tensor_type_proto(int(value.dtype or 0), sizes)
            if value.const_value is not None and value.const_value.size <= _SMALL:
                data[name_of(value)] = ir.serde.serialize_tensor(value.const_value)
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        try:
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except onnx.shape_inference.InferenceError:
            if all(map(is_static, values)):
                raise
            return
        for output in node.outputs:
            if (found := inferred.get(name_of(output))) is not None:
                output.type = ir.serde.deserialize_type_proto_for_type(found)
                output.shape = ir.serde.deserialize_type_proto_for_shape(found)


def extract(
    model: ir.Model, members: Collection[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Model:
    """A copy of these nodes, as a model of its own."""
    nodes = [node for node in model.graph if node in members]
    used = dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs])
    view = ir.GraphView(
        inputs,
        outputs,
        nodes=nodes,
        initializers=[value for value in used if value.is_initializer()],
        opset_imports=dict(model.opset_imports),
        name=model.graph.name,
    )
    return ir.Model(
        view.clone(), ir_version=model.ir_version, producer_name="edgekiln", metadata_props=dict(model.metadata_props)
    )
