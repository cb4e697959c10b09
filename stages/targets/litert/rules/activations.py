"""Finds the activations that exporters write as several nodes, and that LiteRT has one operator for."""

import math

import onnx_ir as ir

from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import attribute, dims, kind, name_of, scalar, sole_reader, source
from stages.lib.rewrite.decompose import has_too_many_axes
from stages.targets.litert.lowering.views import ABSORBED, ACTIVATION


def mark_activations(editor: Editor) -> None:
    """The last node of each stands for all of them, and the rest are frozen, so that no rule takes them apart."""
    for node in editor.graph:
        found = _hard_swish(node) or _gelu(node)
        if found is None or has_too_many_axes(node):
            continue
        code, nodes = found
        position = next(index for index, value in enumerate(nodes[0].inputs) if scalar(value) is None)
        if dims(nodes[-1].outputs[0]) is not None and dims(nodes[-1].outputs[0]) == dims(nodes[0].inputs[position]):
            ACTIVATION.set(nodes[-1], (code, nodes[0], position))
            for absorbed in nodes[:-1]:
                ABSORBED.set(absorbed, True)
                editor.frozen.add(name_of(absorbed))


def _is(value: ir.Value | None, number: float) -> bool:
    return math.isclose(scalar(value) or 0, number, rel_tol=1e-6)


def _other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return source(node, int(node.inputs[0] is value))


def _hard_swish(gate: ir.Node) -> tuple[str, list[ir.Node]] | None:
    if kind(gate) != "HardSigmoid" or (product := sole_reader(gate.outputs[0])) is None or kind(product) != "Mul":
        return None
    standard = math.isclose(attribute(gate, "alpha", 0.2), 1 / 6, rel_tol=1e-6) and attribute(gate, "beta", 0.5) == 0.5
    return ("HARD_SWISH", [gate, product]) if standard and source(gate) in product.inputs else None


def _gelu(erf: ir.Node) -> tuple[str, list[ir.Node]] | None:
    """x * (1 + erf(x / sqrt(2))) / 2, with the factors in any order."""
    if kind(erf) != "Erf" or (first := source(erf).producer()) is None or sole_reader(source(erf)) is not erf:
        return None
    if kind(first) not in ("Div", "Mul") or not _is(first.inputs[1], 2 ** (0.5 if kind(first) == "Div" else -0.5)):
        return None
    add = sole_reader(erf.outputs[0])
    if add is None or kind(add) != "Add" or not _is(_other_input(add, erf.outputs[0]), 1):
        return None
    nodes, factors = [first, erf, add], list[ir.Value]()
    while len(factors) < 2 and (product := sole_reader(nodes[-1].outputs[0])) is not None and kind(product) == "Mul":
        factor = _other_input(product, nodes[-1].outputs[0])
        halving = factor.producer()
        joined = halving is not None and kind(halving) == "Mul" and factor is not source(first)
        factors += [source(halving, 0), source(halving, 1)] if halving is not None and joined else [factor]
        nodes.append(product)
    complete = len(factors) == 2 and source(first) in factors and any(_is(factor, 0.5) for factor in factors)
    return ("GELU", nodes) if complete else None
