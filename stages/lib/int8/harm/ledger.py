"""Adds up measured harm for any choice of integer nodes. A tensor that only moves or clips others adds none."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import onnx_ir as ir

from stages.lib.graph.nodes import attribute, dims, float_inputs, kind, sole_reader
from stages.lib.graph.walk import name_of
from stages.lib.int8.auto.grids import Grid, rounded_tensors
from stages.lib.int8.auto.placement import CLIPPING, MOVING
from stages.lib.int8.harm.measure import Harm

Cause = ir.Value | ir.Node
"""A rounded tensor, or a layer with rounded weights."""

_MOST_LISTED = 200


def decibels(noise: float) -> float:
    """As an SQNR."""
    return min(120.0, -10 * math.log10(max(noise, 1e-30)))


def coarse(number: float) -> float:
    """To a quarter of an octave. Every decision compares such numbers, which a last bit almost never moves."""
    return 2 ** (round(math.log2(number) * 4) / 4) if number > 0 else 0.0


def worth_measuring(grids: Mapping[ir.Value, Grid]) -> dict[ir.Value, Grid]:
    """Without the tensors that a Relu or Clip takes onto the same grid, whose harm is that of its result."""
    return {value: grid for value, grid in grids.items() if _measured_at(value, grids) is value}


def _measured_at(value: ir.Value, grids: Mapping[ir.Value, Grid]) -> ir.Value:
    reader = sole_reader(value)
    if reader is not None and kind(reader) in CLIPPING and grids.get(reader.outputs[0]) == grids[value]:
        return _measured_at(reader.outputs[0], grids)
    return value


class Ledger:
    def __init__(self, graph: ir.Graph, harm: Harm, grids: Mapping[ir.Value, Grid]) -> None:
        self._graph, self._grids, self.harm = graph, grids, harm
        self._own = {value: coarse(noise.sum() + harm.clipping[value]) for value, noise in harm.rounding.items()}
        self.measured_at = {value: _measured_at(value, grids) for value in grids}
        self._weights = {node: coarse(noise) for node, noise in harm.weights.items()}
        self.new_share = {value: self._share_rounded_anew(value) for value in grids}

    def of_tensor(self, value: ir.Value) -> float:
        return self._own.get(self.measured_at[value], 0.0)

    def of_weights(self, node: ir.Node) -> float:
        return self._weights.get(node, 0.0)

    def causes(self, integer: Collection[ir.Node]) -> dict[Cause, float]:
        """The noise from each rounding that happens when these nodes run in integers."""
        found: dict[Cause, float] = {}
        for value in rounded_tensors(self._graph, integer):
            if noise := self.of_tensor(value) * (self.new_share[value] if value.producer() in integer else 1):
                found[value] = noise
        return found | {node: noise for node, noise in self._weights.items() if node in integer and noise}

    def _share_rounded_anew(self, value: ir.Value) -> float:
        """Of a tensor's harm, when an integer node writes it."""
        node = value.producer()
        if node is None or kind(node) not in {*MOVING, *CLIPPING, "Max", "Concat"}:
            return 1.0
        moved = [self._grids.get(each) == self._grids[value] for each in float_inputs(node)]
        if kind(node) != "Concat" or all(moved) or value not in self.harm.rounding:
            return float(not all(moved))
        noise, shapes = self.harm.rounding[value], [dims(each) for each in float_inputs(node)]
        if attribute(node, "axis") != 1 or sum(shape[1] for shape in shapes if shape) != len(noise):
            return 1 - sum(moved) / len(moved)
        anew = [not same for same, shape in zip(moved, shapes, strict=True) if shape for _ in range(shape[1])]
        return coarse(noise[anew].sum() / (noise.sum() or 1))


def ranking(causes: Mapping[Cause, float]) -> list[dict[str, Any]]:
    """The rows of `tensors` in layers.json, most harmful first."""
    total = sum(causes.values())
    return [
        describe(cause) | {"share": round(noise / total, 4), "sqnr_db": round(decibels(noise), 1)}
        for cause, noise in sorted(causes.items(), key=lambda item: -item[1])[:_MOST_LISTED]
    ]


def describe(cause: Cause) -> dict[str, Any]:
    if isinstance(cause, ir.Node):
        return {"tensor": original_name(cause.inputs[1]), "node": name_of(cause), "kind": "weights"}
    node = cause.producer()
    if node is None:
        return {"tensor": original_name(cause), "node": None, "kind": "input"}
    return {"tensor": original_name(cause), "node": name_of(node), "kind": "result"}


def original_name(value: ir.Value | None) -> str:
    """The name that a viewer shows in the source, which rescaling changed."""
    assert value is not None
    return str(value.meta.get("original", name_of(value)))
