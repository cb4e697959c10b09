"""Roughly how long a graph takes for any choice of integer nodes, from its shapes alone.

Each node runs in one kernel, whose time is linear in a few amounts of work. A back end has a table of each kernel's
nanoseconds for each amount, in float and in integers, which `benchmarks.int8.costs` fits to timings in the real
runtime. The tables are committed, so no timing on the building machine can change an artifact.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import (
    dims,
    elements,
    escapes,
    float_inputs,
    kind,
    shape_of,
    sole_reader,
    source,
    typical_shape,
)
from stages.lib.int8.parameters import CLIPPING, FUSED_SCALE, MOVING, gives_integers, place
from stages.lib.int8.spans import GATES, is_gate_of, is_in_gate

Table = Mapping[str, Mapping[str, float]]
"""For each kernel, such as `int8 depthwise`, the nanoseconds for one of each amount."""

# The quick integer kernels take input channels by fours, and outputs by eights. Depthwise ones take 16s.
INPUT_STEP, OUTPUT_STEP, DEPTHWISE_STEP = 4, 8, 16
_LANES = 16
_FREE = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Constant")
_OWN_KERNELS = ("Add", "Concat", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Gelu", "LayerNormalization", "Transpose")
# Under this many nanoseconds, a model's time is mostly the runtime's own, and no table can tell which nodes gain.
_SHORTEST = 150_000
# There, integers are taken to save at least this share of each node's time, and conversions to take none.
_LEAST_GAIN = 0.15


@dataclass(frozen=True)
class Work:
    kernel: str
    amounts: Mapping[str, int]

    def time(self, table: Table, precision: str = "") -> float:
        rates = table.get(f"{precision} {self.kernel}".strip(), {})
        return sum(amount * rates.get(name, 0) for name, amount in self.amounts.items())


@dataclass(frozen=True)
class ConvShape:
    inputs: int
    outputs: int
    groups: int
    taps: int
    places: int

    @classmethod
    def of(cls, node: ir.Node) -> "ConvShape":
        """A matrix product counts as a Conv with one tap."""
        outputs, inputs, *window = layers.weights(node).shape
        groups = layers.groups(node)
        return cls(inputs * groups, outputs, groups, math.prod(window), elements(node.outputs[0]) // outputs)

    @property
    def kernel(self) -> str:
        if self.inputs == self.outputs == self.groups > 1:
            window = "1x1" if self.taps == 1 else "3x3" if self.taps <= 9 else "wide"
            if self.groups % INPUT_STEP:
                return "uneven depthwise"
            return f"{'odd ' * bool(self.groups % DEPTHWISE_STEP)}depthwise {window}"
        if self.groups > 1:
            return "grouped"
        if self.inputs <= INPUT_STEP and self.taps > 1:
            return "first"
        is_odd = self.inputs % INPUT_STEP or self.outputs % OUTPUT_STEP or self.outputs < _LANES
        return f"{'odd ' * bool(is_odd)}{'dense' if self.taps > 1 else 'pointwise'}"

    def work(self, kernel: str = "") -> Work:
        """`padded` counts the products of a kernel that works on whole blocks of channels."""
        inputs, outputs, reads = self.inputs // self.groups, self.outputs // self.groups, self.places * self.taps
        blocks = [count + -count % _LANES for count in (inputs, outputs, self.groups)]
        amounts = {
            "calls": 1,
            "products": reads * inputs * self.outputs,
            "padded": reads * (blocks[2] if inputs == outputs == 1 else blocks[0] * blocks[1] * self.groups),
            "reads": reads * self.groups if inputs * outputs > 1 else self.places,
            "results": self.places * self.outputs,
            "weights": self.taps * inputs * self.outputs,
        }
        return Work(kernel or self.kernel, amounts)


def work_of(node: ir.Node) -> Work:
    """The work of a SiLU or a hard-swish, with any unscaling, is counted at its product."""
    op, inputs = kind(node), float_inputs(node)
    if op in _FREE or FUSED_SCALE.of(node) or is_in_gate(node):
        return Work("free", {})
    if layers.has_weights(node):
        return ConvShape.of(node).work("" if op == "Conv" else "product")
    results = sum(map(elements, node.outputs))
    if layers.is_counted(node):
        products = layers.multiplications(node)
        return Work("product", {"calls": 1, "products": products, "padded": products, "results": results})
    if op == "Mul" and (gate := next(filter(is_in_gate, node.predecessors()), None)):
        return _gated_work(node.outputs[0], kind(gate), not is_gate_of(gate, source(gate)))
    if op in CLIPPING:
        kernel = "fused clip" if layers.has_weights(source(node).producer()) and sole_reader(source(node)) else "clip"
    elif op == "Mul":
        kernel = "Mul" if len({*map(dims, inputs)}) == 1 else "broadcast Mul"
    else:
        kernel = "gate" if op in GATES else op if op in _OWN_KERNELS else "move" if op in MOVING else "other"
    return Work(kernel, {"calls": 1, "values": max([results, *map(elements, inputs)])})


def _gated_work(value: ir.Value, gate: str, scaled: bool) -> Work:
    places = elements(value) // max([*typical_shape(value), 1, 1][1], 1)
    amounts = {"calls": 1, "values": elements(value)} | ({"places": places} if scaled else {})
    return Work("scaled " * scaled + ("SiLU" if gate == "Sigmoid" else "hard-swish"), amounts)


class Costs:
    def __init__(self, graph: ir.Graph, table: Table) -> None:
        self._graph, self._table, self._possible = graph, table, place(graph, ())
        self._in_float = {node: round(self.work(node, False).time(table, "float")) for node in graph}
        self.float_time = max(sum(self._in_float.values()), 1)
        sized = all(None not in (shape_of(node.outputs[0]) or [])[2:] for node in graph if kind(node) == "Conv")
        self.knows_kernels = sized and self.float_time >= _SHORTEST
        """If not, no node is kept in float for the sake of speed."""
        self._gains = {node: self._gain(node) for node in self._possible}

    def work(self, node: ir.Node, integer: bool) -> Work:
        """A back end that writes a node in another form than the graph has it overrides this."""
        return work_of(node)

    def _gain(self, node: ir.Node) -> int:
        gain = self._in_float[node] - round(self.work(node, True).time(self._table, "int8"))
        return gain if self.knows_kernels else max(gain, round(self._in_float[node] * _LEAST_GAIN))

    def gain(self, node: ir.Node) -> int:
        """What running it in integers saves."""
        return self._gains[node]

    def _conversion(self, value: ir.Value, way: str) -> Work:
        """Where float and integer Convs meet, a runtime may also change the layout."""
        between = self._possible.issuperset([value.producer(), *value.consumers()]) and len(value.shape or ()) > 2
        return Work(f"{way}{' between layers' * between}", {"calls": 1, "values": elements(value)})

    def conversion(self, value: ir.Value, way: str) -> int:
        """`way` is `quantize` or `dequantize`."""
        return round(self._conversion(value, way).time(self._table)) if self.knows_kernels else 0

    def of_unscaling(self, gates: Collection[ir.Node]) -> int:
        """What it adds to the time of these gates in integers, if the channels are scaled across them."""
        works = [_gated_work(source(gate), kind(gate), scaled) for gate in gates for scaled in (False, True)]
        times = [work.time(self._table, "int8") for work in works]
        return round(sum(times[1::2]) - sum(times[::2]))

    def share(self, integer: Collection[ir.Node]) -> float:
        """The time with these nodes in integers, over the float model's. It does not depend on their order."""
        conversions = sum(self.conversion(*each) for each in _converted(integer))
        return 1 + (conversions - sum(map(self.gain, integer))) / self.float_time

    def amounts(self, integer: Collection[ir.Node]) -> Counter[tuple[str, str]]:
        """All the work with these nodes in integers, by kernel and amount. The table is fitted to this."""
        found: Counter[tuple[str, str]] = Counter()
        works = [(("float ", "int8 ")[node in integer], self.work(node, node in integer)) for node in self._graph]
        for precision, work in works + [("", self._conversion(*each)) for each in _converted(integer)]:
            found.update({(precision + work.kernel, name): amount for name, amount in work.amounts.items()})
        return found


def _converted(integer: Collection[ir.Node]) -> set[tuple[ir.Value, str]]:
    found = {(v, "quantize") for n in integer for v in float_inputs(n) if not gives_integers(v.producer(), integer)}
    results = (value for node in integer if gives_integers(node, integer) for value in node.outputs)
    return found | {(v, "dequantize") for v in results if escapes(v) or any(r not in integer for r in v.consumers())}
