"""The scale and zero point of every tensor that an integer node reads or writes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import float_inputs, kind, operand, scalar, sole_reader, source
from stages.lib.int8.auto.placement import CLIPPING, MOVING, gives_integers
from stages.lib.int8.ranges import Range

TOP, MIDDLE = 255, 128
# An input of Concat that others read too joins its grid, sparing a pass, if that makes it at most this much coarser.
SHARING_LOSS = 1.5


@dataclass(frozen=True)
class Grid:
    """value = scale * (level - zero), for levels from 0 to 255."""

    scale: float
    zero: int

    @classmethod
    def over(cls, low: float, high: float, exact_low: bool = False) -> "Grid":
        low, high = min(low, 0.0), max(high, 0.0)
        # A tensor of zeros still sets how finely the next layer's bias is rounded.
        scale = max((high - low or 1.0) / TOP, 1e-20)
        if exact_low and (zero := int(-low / scale)) >= 2:
            scale = -low / zero
        return cls(float(np.float32(scale)), min(round(-low / scale), TOP))

    @classmethod
    def symmetric(cls, low: float, high: float) -> "Grid":
        """Its zero point is 0 as an int8."""
        return cls(float(np.float32(max((max(-low, high) or 1.0) / (TOP - MIDDLE), 1e-20))), MIDDLE)

    @property
    def bounds(self) -> Range:
        return -self.zero * self.scale, (TOP - self.zero) * self.scale

    def levels(self, values: np.ndarray | float) -> np.ndarray:
        return np.clip(np.rint(np.float32(values) / np.float32(self.scale)) + self.zero, 0, TOP).astype(np.uint8)


@dataclass(eq=False)
class _Group:
    """Tensors on one grid, and those among them whose range it must hold."""

    members: list[ir.Value]
    deciding: list[ir.Value] = field(default_factory=list)


def rounded_tensors(graph: ir.Graph, integer: Collection[ir.Node]) -> list[ir.Value]:
    found: list[ir.Value] = []
    for node in graph:
        if node in integer:
            found += [*float_inputs(node), *(node.outputs if gives_integers(node, integer) else ())]
    return list(dict.fromkeys(found))


def choose_grids(
    graph: ir.Graph, integer: Collection[ir.Node], range_of: Callable[[ir.Value], Range], symmetric: bool = False
) -> dict[ir.Value, Grid]:
    groups = {value: _Group([value], [value]) for value in rounded_tensors(graph, integer)}

    def extent(*parts: _Group) -> Range:
        ranges = [range_of(value) for part in parts for value in part.deciding]
        return min(0.0, *(low for low, _ in ranges)), max(0.0, *(high for _, high in ranges))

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
            for value in float_inputs(node):
                alone = all(len(member.uses()) == 1 for member in groups[value].members)
                own, shared = extent(groups[value]), extent(groups[value], groups[result])
                if alone and value in groups[value].deciding:
                    defer(value)
                if alone or shared[1] - shared[0] <= SHARING_LOSS * (own[1] - own[0]):
                    join(result, value)

    grids: dict[ir.Value, Grid] = {}
    for group in dict.fromkeys(groups.values()):
        low, high = extent(group)
        # Half of a clipped tensor may sit on the bound, where any rounding would be a bias.
        floors = [floor for value in group.deciding if (floor := _floor(value)) is not None]
        exact = bool(floors) and min(floors) - low < (high - low) / TOP
        grid = Grid.symmetric(low, high) if symmetric else Grid.over(min(floors) if exact else low, high, exact)
        grids.update(dict.fromkeys(group.members, grid))
    return grids


def _floor(value: ir.Value) -> float | None:
    node = value.producer()
    floor = scalar(operand(node, 1)) if node is not None and kind(node) == "Clip" else None
    return floor if floor is not None and -1e30 < floor < 0 else None
