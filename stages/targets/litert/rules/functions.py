"""Functions and normalisations that LiteRT has no operator for."""

import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, dtype, has_constants, operand, operands, scalar, shape, source
from stages.lib.rewrite import arithmetic
from stages.lib.rewrite.passes import Rule

# Abramowitz and Stegun, formula 7.1.26. Its error is under 1.5e-7.
_ERF_STRETCH = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def function(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    match node.op_type:
        case "Neg":
            return build("Mul", x, np.array(-1, dtype(x)))
        case "IsNaN":
            return build("Not", build("Equal", x, x))
        case "Softplus":
            tail = build("Log", build("Add", build("Exp", build("Neg", build("Abs", x))), 1.0))
            return build("Add", build("Relu", x), tail)
        case "Tan":
            return build("Div", build("Sin", x), build("Cos", x))
        case "Sinh" | "Cosh":
            both = build("Sub" if node.op_type == "Sinh" else "Add", build("Exp", x), build("Exp", build("Neg", x)))
            return build("Mul", both, 0.5)
        case "Atanh":
            return build("Mul", build("Log", build("Div", build("Add", 1.0, x), build("Sub", 1.0, x))), 0.5)
        case "Asin":
            return build("Atan", build("Div", x, build("Sqrt", build("Sub", 1.0, build("Mul", x, x)))))
        case _:
            return build("Sub", math.pi / 2, build("Asin", x))


def erf(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    t = build("Div", 1.0, build("Add", build("Mul", build("Abs", x), _ERF_STRETCH), 1.0))
    series = build("Mul", t, _ERF_COEFFICIENTS[0])
    for coefficient in _ERF_COEFFICIENTS[1:]:
        series = build("Mul", build("Add", series, coefficient), t)
    rest = build("Mul", series, build("Exp", build("Neg", build("Mul", x, x))))
    return build("Mul", build("Sign", x), build("Sub", 1.0, rest))


def elu(node: ir.Node, build: Builder) -> ir.Value | None:
    x, alpha = source(node), attribute(node, "alpha", 1.0)
    if alpha == 1:
        return None
    return build("Add", build("Relu", x), build("Mul", build("Elu", build("Min", x, 0.0)), alpha))


def hard_sigmoid(node: ir.Node, build: Builder) -> ir.Value:
    """Through a clip to 6, which LiteRT fuses into the Add."""
    x, slope = source(node), 6 * attribute(node, "alpha", 0.2)
    if not math.isclose(slope, 1, rel_tol=1e-6):
        x = build("Mul", x, slope)
    return build("Mul", build("Clip", build("Add", x, 6 * attribute(node, "beta", 0.5)), 0.0, 6.0), 1 / 6)


def clip(node: ir.Node, build: Builder) -> ir.Value | None:
    plain = dtype(source(node)).kind == "f" and has_constants(node)
    return None if plain else arithmetic.clip_by_max_and_min(node, build)


def power(node: ir.Node, build: Builder) -> ir.Value | None:
    """A square is a product, which is quicker and has an integer form."""
    x = source(node)
    if scalar(node.inputs[1]) == 2 and shape(x) == shape(node.outputs[0]):
        return build("Mul", x, x)
    return arithmetic.power(node, build)


def gemm(node: ir.Node, build: Builder) -> ir.Value | None:
    if len(shape(source(node))) != 2:
        return arithmetic.gemm(node, build)
    if layers.has_weights(node):
        return None
    left, right = (
        build.transpose(source(node, index), [1, 0]) if attribute(node, name) else source(node, index)
        for index, name in enumerate(("transA", "transB"))
    )
    result = _scaled(build("MatMul", left, right), attribute(node, "alpha", 1.0), build)
    bias = operand(node, 2)
    return result if bias is None else build("Add", result, _scaled(bias, attribute(node, "beta", 1.0), build))


def _scaled(x: ir.Value, factor: float, build: Builder) -> ir.Value:
    return x if factor == 1 else build("Mul", x, factor)


def normalization(node: ir.Node, build: Builder) -> ir.Value | None:
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return None
    x, *affine = operands(node)
    rank = len(shape(x))
    if node.op_type == "InstanceNormalization":
        axes, affine = range(2, rank), [build.reshape(value, shape(value) + [1] * (rank - 2)) for value in affine]
    else:
        axes = range(attribute(node, "axis", -1) % rank, rank)
    centred = build("Sub", x, build.reduce("ReduceMean", x, axes))
    variance = build.reduce("ReduceMean", build("Mul", centred, centred), axes)
    result = build("Div", centred, build("Sqrt", build("Add", variance, attribute(node, "epsilon", 1e-5))))
    for op_type, value in zip(("Mul", "Add"), affine, strict=False):
        result = build(op_type, result, value)
    return result


def smallest_k(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    if attribute(node, "largest", 1):
        return None
    negated = build("Neg", source(node))
    values, indices = build.several(2, "TopK", negated, node.inputs[1], axis=attribute(node, "axis", -1))
    return [build("Neg", values), indices]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Acos", "Asin", "Atanh", "Cosh", "IsNaN", "Neg", "Sinh", "Softplus", "Tan"), function),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), normalization),
    "Clip": clip,
    "Elu": elu,
    "Erf": erf,
    "Gemm": gemm,
    "HardSigmoid": hard_sigmoid,
    "Pow": power,
    "TopK": smallest_k,
}
