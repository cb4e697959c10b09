"""Which nodes run in integers, and the quantization parameters of every tensor that they read or write.

The layers run in integers, and so does what lies between two of them and has an integer kernel. Tensors that a node
only moves, clips or joins share one scale and zero point, so that they are rounded once.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Note
from stages.lib.graph.nodes import (
    attribute,
    escapes,
    float_inputs,
    is_activation,
    kind,
    operand,
    scalar,
    sole_reader,
    source,
)
from stages.lib.int8.ranges import Range

# These pick or move values, so their results keep their input's parameters.
MOVING = {
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Split", "Slice", "Gather", "Expand", "Tile"),
    *("MaxPool", "Resize", "DepthToSpace", "Pad"),
}
CLIPPING = {"Relu", "Clip"}
COMPUTING = {"Add", "Mul", "Sigmoid", "HardSigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool", "Concat"}
FUSED_SCALE = Note[bool]("fused scale")
"""On a Mul by a constant for each channel, which the runtime does as it rounds."""
UNSCALING = Note[np.ndarray]("unscaling")
"""On the depthwise Conv that undoes the scaling of a gate's input: its weight for each channel."""
ROUNDED_BEFORE = Note[bool]("rounded before")
"""In a QDQ graph, on a node that moves or joins values which already have its result's parameters."""
TOP, MIDDLE = 255, 128
# An input of Concat that others read too takes its scale, sparing a pass, if that is at most this much coarser.
SHARING_LOSS = 1.5
# A scale may become this much coarser, to spare a HardSigmoid its own rounding and most of its time.
ALIGNING_LOSS = 1.2


def place(graph: ir.Graph, excluded: Collection[str]) -> set[ir.Node]:
    integer: set[ir.Node] = set()
    for node in graph:
        if node.name in excluded:
            continue
        fed = any(gives_integers(value.producer(), integer) for value in float_inputs(node))
        if layers.has_weights(node) or (fed and _has_integer_form(node)):
            integer.add(node)
    # What no integer layer reads is left exact, and so decoders and other tails stay float.
    for node in reversed(graph):
        if kind(node) not in layers.LAYER_KINDS and integer.isdisjoint(node.successors()) and not ends_a_conv(node):
            integer.discard(node)
    return integer


def ends_a_conv(node: ir.Node) -> bool:
    """The Conv rounds its result in any case, and does so more finely over the clipped range."""
    return kind(node) in CLIPPING and kind(source(node).producer()) == "Conv" and sole_reader(source(node)) is node


def gives_integers(node: ir.Node | None, integer: Collection[ir.Node]) -> bool:
    """Gemm and MatMul have kernels that give floats, which spares their results a rounding."""
    return node in integer and kind(node) not in ("Gemm", "MatMul")


def _has_integer_form(node: ir.Node) -> bool:
    op, inputs = kind(node), float_inputs(node)
    if not all(is_activation(value) for value in node.outputs) or any(value.shape is None for value in inputs):
        return False
    if FUSED_SCALE.of(node):
        return True
    if op in ("Add", "Mul"):
        return all(is_activation(value) or 0 < abs(scalar(value) or 0) < 1e30 for value in node.inputs)
    if op in ("Concat", "Max"):
        return len(inputs) == len(node.inputs)
    if inputs != [node.inputs[0]]:
        return False
    if op == "Clip":
        return all(bound is None or scalar(bound) is not None for bound in node.inputs[1:])
    if op == "Resize":
        cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode", "nearest") == "nearest" and not cropped
    if op == "Pad":
        return operand(node, 2) is None or scalar(node.inputs[2]) == 0
    if op == "HardSigmoid":
        return bool(attribute(node, "alpha", 0.2) > 0 and attribute(node, "beta", 0.5) != 0)
    if op == "AveragePool":
        return "dilations" not in node.attributes and not attribute(node, "ceil_mode")
    return op in MOVING | CLIPPING | COMPUTING


@dataclass(frozen=True)
class QuantParams:
    """value = scale * (level - zero), for levels from 0 to 255."""

    scale: float
    zero: int

    @classmethod
    def over(cls, low: float, high: float, exact_low: bool = False) -> "QuantParams":
        low, high = min(low, 0.0), max(high, 0.0)
        # A tensor of zeros still sets how finely the next layer's bias is rounded.
        scale = max((high - low or 1.0) / TOP, 1e-20)
        if exact_low and (zero := int(-low / scale)) >= 2:
            scale = -low / zero
        return cls(float(np.float32(scale)), min(round(-low / scale), TOP))

    @classmethod
    def symmetric(cls, low: float, high: float) -> "QuantParams":
        """Its zero point is 0 as an int8."""
        return cls(float(np.float32(max((max(-low, high) or 1.0) / (TOP - MIDDLE), 1e-20))), MIDDLE)

    @property
    def bounds(self) -> Range:
        return -self.zero * self.scale, (TOP - self.zero) * self.scale

    def levels(self, values: np.ndarray | float) -> np.ndarray:
        return np.clip(np.rint(np.float32(values) / np.float32(self.scale)) + self.zero, 0, TOP).astype(np.uint8)


@dataclass(frozen=True)
class Rounded:
    levels: np.ndarray
    """int8, symmetric, output channels first."""
    scales: np.ndarray
    """One an output channel."""
    bias: np.ndarray
    """In float, with the mean error of the rounding taken out."""
    unsigned: bool = False
    """Whether to store them as uint8."""


@dataclass(eq=False)
class _Group:
    """Tensors with one scale and zero point, and those among them whose range it must hold."""

    members: list[ir.Value]
    deciding: list[ir.Value] = field(default_factory=list)


def rounded_tensors(graph: ir.Graph, integer: Collection[ir.Node]) -> list[ir.Value]:
    found: list[ir.Value] = []
    for node in graph:
        if node in integer:
            found += [*float_inputs(node), *(node.outputs if gives_integers(node, integer) else ())]
    return list(dict.fromkeys(found))


def choose_params(
    graph: ir.Graph,
    integer: Collection[ir.Node],
    range_of: Callable[[ir.Value], Range],
    symmetric: bool = False,
    given: Callable[[ir.Value], QuantParams | None] = lambda value: None,
) -> dict[ir.Value, QuantParams]:
    """`given` has the parameters that some tensors must keep."""
    groups = {value: _Group([value], [value]) for value in rounded_tensors(graph, integer)}

    def extent(*parts: _Group) -> Range:
        ranges = [range_of(value) for part in parts for value in part.deciding]
        return min(0.0, *(low for low, _ in ranges)), max(0.0, *(high for _, high in ranges))

    def settled(group: _Group) -> QuantParams | None:
        """Where a group has several, the last tensor's hold what any reader needs."""
        return next(filter(None, map(given, (*group.deciding, *reversed(group.members)))), None)

    def join(first: ir.Value, second: ir.Value) -> None:
        kept, merged = groups[first], groups[second]
        if kept is not merged:
            kept.members += merged.members
            kept.deciding += merged.deciding
            groups.update(dict.fromkeys(merged.members, kept))

    def defer(value: ir.Value) -> None:
        groups[value].deciding = [other for other in groups[value].deciding if other is not value]

    for node in (node for node in graph if node in integer):
        result = node.outputs[0]
        if kind(node) in MOVING:
            for value in node.outputs:
                defer(value)
                join(source(node), value)
        elif kind(node) in CLIPPING or kind(node) == "Max":
            # Rounding keeps order, so an input that only this node reads needs no more range than the result.
            for value in float_inputs(node):
                if sole_reader(value) is node:
                    defer(value)
                join(result, value)
        elif kind(node) == "Concat":
            for value in (value for value in float_inputs(node) if not settled(groups[value])):
                alone = all(len(member.uses()) == 1 for member in groups[value].members)
                own, shared = extent(groups[value]), extent(groups[value], groups[result])
                if alone and value in groups[value].deciding:
                    defer(value)
                if alone or shared[1] - shared[0] <= SHARING_LOSS * (own[1] - own[0]):
                    join(result, value)

    params_of: dict[ir.Value, QuantParams] = {}
    for group in dict.fromkeys(groups.values()):
        low, high = extent(group)
        # Half of a clipped tensor may sit on the bound, where any rounding would be a bias.
        floors = [floor for value in group.deciding if (floor := _floor(value)) is not None]
        exact = bool(floors) and min(floors) - low < (high - low) / TOP
        params = (
            QuantParams.symmetric(low, high)
            if symmetric
            else QuantParams.over(min(floors) if exact else low, high, exact)
        )
        gates = [node for value in group.members for node in value.consumers() if _is_even_gate(node, integer)]
        if gates and not symmetric:
            params = _aligned_with(gates[0], params, len(group.members) == 1)
        params_of.update(dict.fromkeys(group.members, settled(group) or params))
    for node in (node for node in graph if _is_even_gate(node, integer) and not symmetric):
        if len(groups[node.outputs[0]].members) == 1 and (exactly := _of_gate(node, params_of[source(node)])):
            params_of[node.outputs[0]] = exactly
    return params_of


def _is_even_gate(node: ir.Node, integer: Collection[ir.Node]) -> bool:
    return kind(node) == "HardSigmoid" and node in integer and attribute(node, "beta", 0.5) == 0.5


def _aligned_with(gate: ir.Node, params: QuantParams, alone: bool) -> QuantParams:
    """A little coarser, so that the gate shuts on a level. It then only clips its input's levels, with no rounding."""
    (low, high), shut = params.bounds, 0.5 / attribute(gate, "alpha", 0.2)
    for steps in range(int(shut / params.scale), 0, -1):
        scale = shut / steps
        if scale > params.scale * ALIGNING_LOSS:
            break
        # Below the level where a hard-swish shuts, all values are alike.
        zero = steps if alone and _is_hard_swish_input(source(gate)) else max(steps, round(-low / scale))
        if (TOP - zero + 0.5) * scale >= high and zero <= TOP:
            return QuantParams(float(np.float32(scale)), zero)
    return params


def _is_hard_swish_input(value: ir.Value) -> bool:
    """Whether only a HardSigmoid reads it, and the product of the two."""
    readers = {kind(node): node for node in value.consumers()}
    if len(value.uses()) != 2 or set(readers) != {"HardSigmoid", "Mul"} or escapes(value):
        return False
    return sole_reader(readers["HardSigmoid"].outputs[0]) is readers["Mul"]


def _of_gate(gate: ir.Node, before: QuantParams) -> QuantParams | None:
    """The parameters by which the input's levels, once clipped, are the gate's result."""
    slope = attribute(gate, "alpha", 0.2)
    steps = 0.5 / slope / before.scale
    if abs(steps - round(steps)) > 1e-3 or not 0 < round(steps) <= before.zero:
        return None
    return QuantParams(float(np.float32(before.scale * slope)), before.zero - round(steps))


def is_exact_gate(node: ir.Node, params_of: Mapping[ir.Value, QuantParams]) -> bool:
    if not _is_even_gate(node, [node]) or source(node) not in params_of or node.outputs[0] not in params_of:
        return False
    return _of_gate(node, params_of[source(node)]) == params_of[node.outputs[0]]


def _floor(value: ir.Value) -> float | None:
    node = value.producer()
    floor = scalar(operand(node, 1)) if node is not None and kind(node) == "Clip" else None
    return floor if floor is not None and -1e30 < floor < 0 else None
