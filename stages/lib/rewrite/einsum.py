"""Einsum as transposes and matrix products."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, operands, shape
from stages.lib.rewrite.passes import Rule

Term = tuple[ir.Value, list[str]]
"""A tensor, and a label for each of its axes."""


def einsum(node: ir.Node, build: Builder) -> ir.Value | None:
    sources, arrow, target = attribute(node, "equation").replace(" ", "").partition("->")
    terms = [
        (value, _labels(text, len(shape(value))))
        for value, text in zip(operands(node), sources.split(","), strict=True)
    ]
    if any(len(set(labels)) < len(labels) for _, labels in terms):
        return None
    if not arrow:
        target = "..." + "".join(
            sorted(letter for letter in sources if letter.isalpha() and sources.count(letter) == 1)
        )
    wanted = _labels(target, len(shape(node.outputs[0])))
    # Without its axes of length 1, a term needs no broadcasting.
    result, *rest = (_without_unit_axes(term, build) for term in terms)
    while rest:
        other, *rest = rest
        result = _product(result, other, {*wanted, *(label for _, labels in rest for label in labels)}, build)
    value, labels = _summed(result, set(wanted), build)
    order = [labels.index(label) for label in wanted if label in labels]
    return build.reshape(build.transpose(value, order), shape(node.outputs[0]))


def _labels(text: str, rank: int) -> list[str]:
    before, _, after = text.partition("...")
    hidden = rank - len(before) - len(after)
    return [*before, *(str(axis) for axis in range(-hidden, 0)), *after]


def _without_unit_axes(term: Term, build: Builder) -> Term:
    value, labels = term
    kept = {label: length for label, length in zip(labels, shape(value), strict=True) if length != 1}
    return build.reshape(value, list(kept.values())), list(kept)


def _summed(term: Term, needed: set[str], build: Builder) -> Term:
    value, labels = term
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        value = build.reduce("ReduceSum", value, axes, keepdims=0)
    return value, [label for label in labels if label in needed]


def _product(left: Term, right: Term, needed: set[str], build: Builder) -> Term:
    left = _summed(left, needed | set(right[1]), build)
    right = _summed(right, needed | set(left[1]), build)
    lengths = {
        label: length for value, labels in (left, right) for label, length in zip(labels, shape(value), strict=True)
    }
    batch = [label for label in left[1] if label in right[1] and label in needed]
    inner = [label for label in left[1] if label not in needed]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]

    def arranged(term: Term, *groups: Sequence[str]) -> ir.Value:
        ordered = build.transpose(term[0], [term[1].index(label) for group in groups for label in group])
        return build.reshape(ordered, [math.prod(lengths[label] for label in group) for group in groups])

    product = build("MatMul", arranged(left, batch, rows, inner), arranged(right, batch, inner, columns))
    labels = batch + rows + columns
    return build.reshape(product, [lengths[label] for label in labels]), labels


RULES: dict[str, Rule] = {"Einsum": einsum}
