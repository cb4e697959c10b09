"""layers.json: which layers run in integers, why the others do not, and what each loses in a simulation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.difference import Difference
from stages.lib.graph.nodes import (
    attribute,
    attribute_values,
    constant,
    is_activation,
    kind,
    name_of,
    operand,
    source,
)
from stages.lib.graph.one_node import run_node
from stages.lib.graph.runtime import Arrays, Fetcher
from stages.lib.int8.calibration import Calibration, portable
from stages.lib.int8.parameters import ROUNDED_BEFORE

INTEGER_OPERATORS = {"QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger"}
INTEGER_OPERATORS |= {"DynamicQuantizeLSTM", "QAttention"}
# What ONNX Runtime's quantizer adds to the name of a node that it replaces.
SUFFIXES = ("", "_quant", "_MatMul_quant")
SAMPLES = 2
# A share of a large result is enough for a figure in tenths of a dB.
MOST_VALUES = 1 << 18


def integer_nodes(quantized: ir.Model) -> set[str]:
    """Read off the result, not off what was asked for."""
    names: set[str] = set()
    for node in quantized.graph.all_nodes():
        dequantized = [kind(_origin(value)) == "DequantizeLinear" for value in node.inputs[:2]]
        requantized = any(kind(reader) == "QuantizeLinear" for reader in node.successors())
        if (
            node.op_type in INTEGER_OPERATORS
            or node.op_type.startswith("QLinear")
            or (kind(node) in layers.LAYER_KINDS and all(dequantized))
            or (not layers.is_counted(node) and any(dequantized) and requantized)
        ):
            names.update(name_of(node).removesuffix(suffix) for suffix in SUFFIXES)
    return names


def _origin(value: ir.Value | None) -> ir.Node | None:
    """The node that gave its values. A back end may round them before they are moved or joined."""
    node = None if value is None else value.producer()
    while node is not None and ROUNDED_BEFORE.of(node):
        node = source(node).producer()
    return node


def explain(
    model: ir.Model, integer: set[str], reasons: Mapping[str, str], errors: Mapping[str, float]
) -> dict[str, Any]:
    """`model` is the float graph that was quantized. The share counts the multiplications of its layers."""
    integer = integer - set(reasons)
    rows, work = [], {True: 0, False: 0}
    others: dict[str, list[str]] = {}
    for node in model.graph.all_nodes():
        name = name_of(node)
        if not layers.is_counted(node):
            if name in reasons:
                others.setdefault(reasons[name], []).append(name)
            continue
        work[name in integer] += layers.multiplications(node)
        fallback = _obstacle(node) if node.graph is model.graph else "inside If or Loop"
        rows.append(
            {
                "node": name,
                "op": node.op_type,
                "precision": "int8" if name in integer else "float",
                "reason": None if name in integer else reasons.get(name, fallback),
                "sqnr_db": errors.get(name) if name in integer else None,
                "multiplications": layers.multiplications(node),
            }
        )
    share = work[True] / max(sum(work.values()), 1)
    return {"integer_share": round(share, 4), "layers": rows, "other_float_nodes": others}


def _obstacle(node: ir.Node) -> str:
    if kind(node) in layers.LAYER_KINDS and all(map(is_activation, node.inputs[:2])):
        return "it multiplies two activations"
    return "the quantizer has no integer form for it"


def layer_errors(model: ir.Model, qdq: ir.Model, calibration: Calibration) -> dict[str, float]:
    """Each integer layer's own SQNR in dB: its input and weights are rounded, and everything before it is exact."""
    twins = quantized_twins(model, qdq)
    readers: dict[str, list[ir.Node]] = {}
    for node in twins:
        readers.setdefault(name_of(source(node, int(constant(node.inputs[0]) is not None))), []).append(node)
    others = {name_of(v) for node in twins for v in node.inputs[1:] if v is not None and constant(v) is None}
    if not twins:
        return {}
    fetcher = Fetcher(portable(model), [*readers, *sorted(others)])

    def compare(feeds: Arrays) -> dict[ir.Node, Difference]:
        held: Arrays = {}
        found, waiting = {}, []
        for arrays in fetcher.batches(feeds):
            held |= arrays
            waiting += [node for name in arrays for node in readers.get(name, [])]
            for node in [node for node in waiting if all(name in held for name in _activations(node))]:
                found[node] = _own_error(node, twins[node], held)
                waiting.remove(node)
            needed = others.union(*map(_activations, waiting))
            held = {name: array for name, array in held.items() if name in needed}
        return found

    totals = {node: Difference() for node in twins}
    for differences in calibration.each(compare, SAMPLES, "layer errors", fetcher.workers):
        for node, difference in differences.items():
            totals[node].merge(difference)
    return {name_of(node): round(total.sqnr_db, 1) for node, total in totals.items()}


def quantized_twins(model: ir.Model, qdq: ir.Model) -> dict[ir.Node, ir.Node]:
    """Each float layer that runs in integers, with the node that stands for it in the QDQ graph."""
    quantized = {
        node.name: node
        for node in layers.layers(qdq.graph)
        if all(kind(_origin(value)) == "DequantizeLinear" for value in node.inputs[:2])
    }
    return {node: quantized[node.name] for node in layers.layers(model.graph) if node.name in quantized}


def _activations(node: ir.Node) -> list[str]:
    return [name_of(value) for value in node.inputs if value is not None and constant(value) is None]


def _own_error(node: ir.Node, twin: ir.Node, arrays: Arrays) -> Difference:
    values = [operand(node, index) for index in range(len(twin.inputs))]
    exact = [
        constant(value) if value is None or value.name not in arrays else arrays[name_of(value)] for value in values
    ]

    def result(operands: list[np.ndarray | None]) -> np.ndarray:
        flat = run_node(node.op_type, *operands, **attribute_values(node)).ravel()
        return flat[:: flat.size // MOST_VALUES * 2 + 1].copy()

    return Difference().add(result(exact), result(list(map(as_quantized, exact, twin.inputs))))


def as_quantized(exact: np.ndarray | None, quantized: ir.Value | None) -> np.ndarray | None:
    """An operand of a layer, as the layer's twin in the QDQ graph receives it."""
    if (node := _origin(quantized)) is None or kind(node) != "DequantizeLinear":
        return exact if (stored := constant(quantized)) is None else stored
    levels, scale, zero = (constant(operand(node, index)) for index in range(3))
    assert scale is not None
    if levels is None:
        assert exact is not None and zero is not None
        limits, steps = np.iinfo(zero.dtype), exact / scale
        np.clip(np.rint(steps, out=steps), limits.min - int(zero.item()), limits.max - int(zero.item()), out=steps)
        return np.multiply(steps, scale, out=steps)
    along = [-1 if axis == attribute(node, "axis", 1) % levels.ndim else 1 for axis in range(levels.ndim)]
    shifted = levels if zero is None else levels.astype(np.int32) - zero.reshape(along)
    return shifted.astype(np.float32) * scale.reshape(along)
