"""layers.json: which layers run in integers, why the others do not, and what each loses."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import is_activation, kind
from stages.lib.graph.walk import name_of

INTEGER_OPERATORS = {"QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger"}
INTEGER_OPERATORS |= {"DynamicQuantizeLSTM", "QAttention"}
# What ONNX Runtime's quantizer adds to the name of a node that it replaces.
SUFFIXES = ("", "_quant", "_MatMul_quant")


def integer_nodes(quantized: ir.Model) -> set[str]:
    """Read off the result, not off what was asked for."""
    names: set[str] = set()
    for node in quantized.graph.all_nodes():
        dequantized = [value is not None and kind(value.producer()) == "DequantizeLinear" for value in node.inputs[:2]]
        requantized = any(kind(reader) == "QuantizeLinear" for reader in node.successors())
        if (
            node.op_type in INTEGER_OPERATORS
            or node.op_type.startswith("QLinear")
            or (kind(node) in layers.LAYER_KINDS and all(dequantized))
            or (not layers.is_counted(node) and any(dequantized) and requantized)
        ):
            names.update(name_of(node).removesuffix(suffix) for suffix in SUFFIXES)
    return names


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
