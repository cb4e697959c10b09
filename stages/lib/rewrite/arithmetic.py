"""Arithmetic in terms of simpler operators."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import (
    attribute,
    constant,
    dtype,
    has_constants,
    operand,
    operands,
    reduced_axes,
    shape,
    source,
)
from stages.lib.rewrite.passes import Rule

SUMS = {
    "ReduceL1": ("Abs", None),
    "ReduceL2": ("Mul", "Sqrt"),
    "ReduceLogSum": (None, "Log"),
    "ReduceSumSquare": ("Mul", None),
}
Term = tuple[ir.Value, list[str]]
"""A tensor, and a label for each of its axes."""


def pairwise(node: ir.Node, build: Builder) -> ir.Value | None:
    """Sum, Mean, Min and Max take any number of inputs."""
    values = operands(node)
    if node.op_type in ("Min", "Max") and len(values) == 2:
        return None
    op_type = node.op_type if node.op_type in ("Min", "Max") else "Add"
    result = functools.reduce(lambda left, right: build(op_type, left, right), values)
    return build("Div", result, float(len(values))) if node.op_type == "Mean" else result


def clip_by_max_and_min(node: ir.Node, build: Builder) -> ir.Value:
    result, low, high = source(node), operand(node, 1), operand(node, 2)
    for op_type, bound, sign in (("Max", low, -1), ("Min", high, 1)):
        content = constant(bound)
        if bound is not None and (content is None or sign * content.item() < np.finfo(np.float32).max):
            result = build(op_type, result, bound)
    return result


def modulo(node: ir.Node, build: Builder) -> ir.Value:
    x, y = operands(node)
    quotient = build("Div", x, y)
    if dtype(x).kind == "f":
        quotient = build("Mul", build("Sign", quotient), build("Floor", build("Abs", quotient)))
    remainder = build("Sub", x, build("Mul", quotient, y))
    if attribute(node, "fmod", 0):
        return remainder
    wrong_sign = build("Less", build("Mul", remainder, build("Sign", y)), np.zeros((), dtype(x)))
    return build("Where", wrong_sign, build("Add", remainder, y), remainder)


def reciprocal(node: ir.Node, build: Builder) -> ir.Value:
    """A runtime's own reciprocal may add a small number to its input."""
    return build("Div", 1.0, source(node))


def power(node: ir.Node, build: Builder) -> ir.Value | None:
    base, exponent = operands(node)
    return None if dtype(base) == dtype(exponent) else build("Pow", base, build.cast(exponent, dtype(base)))


def matmul(node: ir.Node, build: Builder) -> ir.Value | None:
    """Gives a one-dimensional operand a second axis."""
    left, right = operands(node)
    if min(len(shape(left)), len(shape(right))) > 1:
        return None
    if len(shape(left)) == 1:
        left = build.reshape(left, [1, *shape(left)])
    if len(shape(right)) == 1:
        right = build.reshape(right, [*shape(right), 1])
    return build.reshape(build("MatMul", left, right), shape(node.outputs[0]))


def gemm(node: ir.Node, build: Builder) -> ir.Value | None:
    """Opset 29 lets A have any rank."""
    left, *rest = operands(node)
    dims = shape(left)
    if len(dims) == 2 or (attribute(node, "transA", 0) and len(dims) > 1):
        return None
    rows = build.reshape(left, [math.prod(dims[:-1]), dims[-1]])
    product = build("Gemm", rows, rest[0], alpha=attribute(node, "alpha", 1.0), transB=attribute(node, "transB", 0))
    result = build.reshape(product, shape(node.outputs[0]))
    return build("Add", result, build("Mul", rest[1], attribute(node, "beta", 1.0))) if rest[1:] else result


def reduction(node: ir.Node, build: Builder) -> ir.Value | None:
    """Rewrites the reductions that are built on a sum, and those that have no axes to reduce."""
    if not has_constants(node):
        return None
    x, axes, keepdims = source(node), reduced_axes(node), attribute(node, "keepdims", 1)
    if node.op_type not in SUMS:
        return None if axes else x
    before, after = SUMS[node.op_type]
    if before:
        x = build(before, *[x] * (2 if before == "Mul" else 1))
    if axes:
        x = build.reduce("ReduceSum", x, axes, keepdims)
    return build(after, x) if after else x


def log_sum_exp(node: ir.Node, build: Builder) -> ir.Value | None:
    if not has_constants(node):
        return None
    x, axes = source(node), reduced_axes(node)
    return build.reshape(_log_sum_exp(x, axes, build), shape(node.outputs[0])) if axes else x


def log_softmax(node: ir.Node, build: Builder) -> ir.Value:
    """The log of a softmax is minus infinity wherever the softmax underflows."""
    x = source(node)
    return build("Sub", x, _log_sum_exp(x, [attribute(node, "axis", -1)], build))


def _log_sum_exp(x: ir.Value, axes: list[int], build: Builder) -> ir.Value:
    peak = build.reduce("ReduceMax", x, axes)
    return build("Add", peak, build("Log", build.reduce("ReduceSum", build("Exp", build("Sub", x, peak)), axes)))


def last_extremum(node: ir.Node, build: Builder) -> ir.Value | None:
    if not attribute(node, "select_last_index", 0):
        return None
    x, axis = source(node), attribute(node, "axis", 0)
    length = shape(x)[axis]
    flipped = build("Slice", x, [-1], [-length - 1], [axis], [-1])
    found = build(node.op_type, flipped, axis=axis, keepdims=attribute(node, "keepdims", 1))
    return build("Sub", np.array(length - 1, np.int64), found)


def cast(node: ir.Node, build: Builder) -> ir.Value | None:
    x, to = source(node), dtype(node.outputs[0])
    return build.cast(x, to) if node.op_type == "CastLike" or dtype(x) == to else None


def einsum(node: ir.Node, build: Builder) -> ir.Value | None:
    """As transposes and matrix products."""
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


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Sum", "Mean", "Min", "Max"), pairwise),
    **dict.fromkeys((*SUMS, "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"), reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), last_extremum),
    **dict.fromkeys(("Cast", "CastLike"), cast),
    "Einsum": einsum,
    "Gemm": gemm,
    "LogSoftmax": log_softmax,
    "MatMul": matmul,
    "Mod": modulo,
    "Pow": power,
    "Reciprocal": reciprocal,
    "ReduceLogSumExp": log_sum_exp,
}
