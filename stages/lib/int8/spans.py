"""Finds the channels that can be scaled with no change to the model's results.

Each channel that a Conv writes gets a number, and the numbers are followed through the graph to the layers that read
them. An Add ties two numbers together. A node that would notice a scale pins all that reach it.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import (
    attribute,
    attribute_values,
    constant,
    dims,
    escapes,
    float_inputs,
    has_constants,
    is_activation,
    kind,
    operand,
    operands,
    scalar,
    shape_of,
    sole_reader,
    source,
    typical_shape,
)
from stages.lib.graph.one_node import run_node
from stages.lib.int8.parameters import UNSCALING

GATES = ("Sigmoid", "HardSigmoid")
# f(s * x) = s * f(x) for each channel, when s > 0.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Pad")
_MOVES = ("Concat", "Split", "Slice", "Gather", "Transpose", "Reshape", "Flatten", "Squeeze", "DepthToSpace")


@dataclass(eq=False)
class Span:
    """Channels that are scaled together, each by a factor of its own."""

    size: int
    tensors: dict[ir.Value, np.ndarray]
    """For each channel of a tensor, the position of its factor, or -1 if it belongs to another span."""
    moved: list[ir.Value]
    """The tensors that only rearrange or join others. Not all of them have channels."""
    starts: list[ir.Value]
    """Where the scale is applied: by the Conv that writes it, or else by a Mul after it."""
    readers: list[ir.Node]
    gates: list[ir.Node] = field(default_factory=list)
    """The Sigmoids of SiLU or hard-swish, which must go on reading unscaled values."""

    def of_channels(self, value: ir.Value, factors: np.ndarray) -> np.ndarray:
        return np.append(factors, 1.0)[self.tensors[value]]


def find_spans(editor: Editor, start_anywhere: bool = False) -> list[Span]:
    """With `start_anywhere`, a span may also start after a node that no scale passes, such as an activation."""
    tracker = _Tracker(editor, start_anywhere)
    for node in editor.graph:
        tracker.follow(node)
    return tracker.spans()


def is_gate_of(gate: ir.Node | None, value: ir.Value) -> bool:
    """Whether its only reader multiplies its result and `value`, which is its input."""
    if gate is None or kind(gate) not in GATES or source(gate) is not value:
        return False
    product = sole_reader(gate.outputs[0])
    return (
        attribute(gate, "alpha", 1.0) > 0 and product is not None and kind(product) == "Mul" and value in product.inputs
    )


def is_in_gate(node: ir.Node) -> bool:
    """Whether it is the gate of a SiLU or a hard-swish, or unscales for one."""
    if kind(node) not in (*GATES, "Clip"):
        return UNSCALING.of(node) is not None
    before = source(node).producer()
    return is_gate_of(node, source(node)) or (before is not None and UNSCALING.of(before) is not None)


def _channels(value: ir.Value) -> int | None:
    sizes = shape_of(value) or []
    return sizes[1] if len(sizes) > 1 and is_activation(value) else None


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    """With a length of 1 along each axis, but the channels', where nothing changes."""
    for axis in reversed(range(numbers.ndim)):
        if axis != 1 and (numbers == (first := numbers.take([0], axis))).all():
            numbers = first
    return numbers


class _Tracker:
    def __init__(self, editor: Editor, start_anywhere: bool) -> None:
        self._editor, self._start_anywhere = editor, start_anywhere
        self._numbers: dict[ir.Value, np.ndarray] = {}
        """Each broadcasts to its tensor's shape."""
        self._tied_to: list[int] = []
        self._starts: list[ir.Value] = []
        self._pinned: set[int] = set()
        self._moved: set[ir.Value] = set()
        self._readers: list[ir.Node] = []
        self._gates: list[ir.Node] = []

    def follow(self, node: ir.Node) -> None:
        is_free = self._editor.is_free(node, node.op_type)
        if not (is_free and self._passes(node)):
            for value in operands(node):
                self._pin(value)
        for value in node.outputs:
            if value not in self._numbers and (count := _channels(value)) and len(value.shape or ()) > 2:
                numbers = np.arange(count) + len(self._tied_to)
                self._tied_to += numbers.tolist()
                self._numbers[value] = numbers.reshape(1, -1, *[1] * (len(value.shape or ()) - 2))
                self._starts.append(value)
                if not is_free or not (self._start_anywhere or (kind(node) == "Conv" and layers.has_weights(node))):
                    self._pin(value)
            if escapes(value):
                self._pin(value)

    def _pin(self, value: ir.Value) -> None:
        if value in self._numbers:
            self._pinned.update(np.unique(self._numbers[value]).tolist())

    def _by_channel(self, value: ir.Value) -> np.ndarray | None:
        numbers = self._numbers.get(value)
        return numbers.ravel() if numbers is not None and numbers.shape[1:2] == (numbers.size,) else None

    def _passes(self, node: ir.Node) -> bool:
        """Whether a scale on its inputs can be undone or handed on. If it is handed on, the results get numbers."""
        op, inputs = kind(node), float_inputs(node)
        if op in _MOVES:
            return self._move(node)
        if self._start_anywhere and op in ("Mul", "GlobalAveragePool"):
            return False
        if op == "Mul":
            gates = [value for value in inputs if kind(value.producer()) in GATES]
            inputs = [value for value in inputs if value not in gates]
            for value in gates:
                self._pin(value)
        if not inputs or any(self._by_channel(value) is None for value in inputs):
            return False
        if op in ("Conv", "Gemm") and layers.has_weights(node):
            self._readers.append(node)
            return True
        if is_gate_of(node, inputs[0]) and not self._start_anywhere:
            self._gates.append(node)
            return True
        if op == "Add":
            fits = len(inputs) == 2
        elif op == "Pad":
            fits = has_constants(node) and not scalar(operand(node, 2))
        else:
            fits = len(inputs) == 1 and (op == "Mul" or (op in _HOMOGENEOUS and inputs[0] is node.inputs[0]))
        forms = {(_channels(value), len(value.shape or ())) for value in (*inputs, *node.outputs)}
        if not fits or len(forms) > 1 or (op in ("Pad", "Resize") and self._moves_channels(node)):
            return False
        for first, second in zip(
            *(self._numbers[value].ravel().tolist() for value in (inputs[0], inputs[-1])), strict=True
        ):
            self._tied_to[self._root(first)] = self._root(second)
        self._numbers[node.outputs[0]] = self._numbers[inputs[0]]
        return True

    @staticmethod
    def _moves_channels(node: ir.Node) -> bool:
        if kind(node) == "Resize":
            return attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return operand(node, 3) is not None or bool(np.asarray(constant(node.inputs[1])).reshape(2, -1)[:, 1].any())

    def _move(self, node: ir.Node) -> bool:
        op, inputs = kind(node), operands(node) if kind(node) == "Concat" else [source(node)]
        values = [*inputs, *node.outputs]
        if any(value not in self._numbers for value in inputs) or not has_constants(node, len(inputs)):
            return False
        if not self._start_anywhere and all(self._pinned.issuperset(self._numbers[v].flat) for v in inputs):
            return False
        along_channels = attribute(node, "axis") == 1 and all(self._by_channel(value) is not None for value in inputs)
        if op in ("Concat", "Split") and along_channels and all(map(_channels, values)):
            whole = [self._numbers[value] for value in inputs]
        elif all((sizes := dims(value)) and all(sizes) for value in values):
            whole = [np.broadcast_to(self._numbers[value], typical_shape(value)) for value in inputs]
        else:
            return False
        if op == "Split":
            axis = attribute(node, "axis", 0)
            results = np.split(whole[0], np.cumsum([typical_shape(value)[axis] for value in node.outputs])[:-1], axis)
        else:
            others = map(constant, node.inputs[len(inputs) :])
            results = [run_node(op, *(each.astype(np.float32) for each in whole), *others, **attribute_values(node))]
        for value, numbers in zip(node.outputs, results, strict=True):
            self._numbers[value] = _narrowed(numbers).astype(np.int64)
        self._moved.update(node.outputs)
        return True

    def _root(self, number: int) -> int:
        while (parent := self._tied_to[number]) != number:
            self._tied_to[number] = self._tied_to[parent]
            number = parent
        return number

    def spans(self) -> list[Span]:
        roots = np.array([self._root(number) for number in range(len(self._tied_to))], np.int64)
        held = {value: set(roots[numbers].ravel().tolist()) for value, numbers in self._numbers.items()}
        groups: list[set[int]] = []
        for value in self._starts:
            joined = held[value].union(*(group for group in groups if not group.isdisjoint(held[value])))
            groups = [*(group for group in groups if group.isdisjoint(joined)), joined]
        pinned, found = set(roots[[*self._pinned]].tolist()), []
        for group in (group for group in groups if group.isdisjoint(pinned)):
            positions = np.full(len(roots), -1)
            positions[sorted(group)] = range(len(group))
            members = [value for value in held if not group.isdisjoint(held[value])]
            tensors = {v: positions[roots[numbers]] for v in members if (numbers := self._by_channel(v)) is not None}
            moved, starts = ([value for value in members if value in each] for each in (self._moved, self._starts))
            readers, gates = (
                [node for node in each if source(node) in tensors] for each in (self._readers, self._gates)
            )
            if readers:
                found.append(Span(len(group), tensors, moved, starts, readers, gates))
        return found
