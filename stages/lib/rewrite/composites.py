"""Activations and normalisations in terms of simpler operators."""

import functools
import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, has_constants, operands, shape, source
from stages.lib.rewrite.fold import as_affine
from stages.lib.rewrite.passes import Rule

SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def activation(node: ir.Node, build: Builder) -> ir.Value:
    x, alpha = source(node), attribute(node, "alpha", SELU_ALPHA if node.op_type == "Selu" else 1.0)
    match node.op_type:
        case "Mish":
            return build("Mul", x, build("Tanh", build("Softplus", x)))
        case "Swish":
            return build("Mul", x, build("Sigmoid", x if alpha == 1 else build("Mul", x, alpha)))
        case "Selu":
            return build("Mul", build("Elu", x, alpha=alpha), attribute(node, "gamma", SELU_GAMMA))
        case "Celu":
            return build("Mul", build("Elu", build("Div", x, alpha)), alpha)
        case "Softsign":
            return build("Div", x, build("Add", build("Abs", x), 1.0))
        case "ThresholdedRelu":
            return build("Where", build("Greater", x, alpha), x, 0.0)
        case _:
            return build("Mul", x, build("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def batch_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    """A variance can overflow fp16 where the factor that it leads to does not."""
    dims = shape(source(node))
    if attribute(node, "training_mode", 0) or (affine := as_affine(node, len(dims), math.prod(dims[1:2]))) is None:
        return None
    factor, shift = (part.astype(np.float32).reshape([1, -1] + [1] * (len(dims) - 2)) for part in affine)
    return build("Add", build("Mul", source(node), factor), shift)


def instance_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    x, scale, bias = operands(node)
    if len(shape(x)) in (3, 4) and has_constants(node):
        return None
    return _group_norm(x, scale, bias, shape(x)[1], attribute(node, "epsilon", 1e-5), build)


def group_norm(node: ir.Node, build: Builder) -> ir.Value:
    x, scale, bias = operands(node)
    return _group_norm(x, scale, bias, attribute(node, "num_groups"), attribute(node, "epsilon", 1e-5), build)


def _group_norm(x: ir.Value, scale: ir.Value, bias: ir.Value, groups: int, epsilon: float, build: Builder) -> ir.Value:
    dims = shape(x)
    size = math.prod(dims[1:])
    grouped = build.reshape(x, [dims[0], groups, size // groups])
    ones = np.ones(groups, np.float32)
    normal = build("InstanceNormalization", grouped, ones, 0 * ones, epsilon=epsilon)
    # Opset 18 has a scale for each group, and opset 21 one for each channel.
    count = shape(scale)[0]
    scaled = build("Mul", build.reshape(normal, [dims[0], count, size // count]), build.reshape(scale, [count, 1]))
    return build.reshape(build("Add", scaled, build.reshape(bias, [count, 1])), dims)


def layer_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    """Leaves only a constant scale and bias, of exactly the normalised shape."""
    x, *affine = operands(node)
    axis = attribute(node, "axis", -1)
    dims = shape(x)[axis:]
    if len(node.outputs) > 1 or (has_constants(node) and all(shape(value) == dims for value in affine)):
        return None
    result = build(node.op_type, x, np.ones(dims, np.float32), axis=axis, epsilon=attribute(node, "epsilon", 1e-5))
    for op_type, value in zip(("Mul", "Add"), affine, strict=False):
        result = build(op_type, result, value)
    return result


def rms_norm(node: ir.Node, build: Builder) -> ir.Value:
    x, scale = operands(node)
    rank = len(shape(x))
    mean = build.reduce("ReduceMean", build("Mul", x, x), range(attribute(node, "axis", -1) % rank, rank))
    return build("Mul", build("Div", x, build("Sqrt", build("Add", mean, attribute(node, "epsilon", 1e-5)))), scale)


def lp_norm(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    norm = build.reduce(f"ReduceL{attribute(node, 'p', 2)}", x, [attribute(node, "axis", -1)])
    return build("Div", x, build("Max", norm, float(np.finfo(np.float32).tiny)))


def local_response_norm(node: ir.Node, build: Builder) -> ir.Value:
    x, size = source(node), attribute(node, "size")
    dims = shape(x)
    spatial = [0] * (len(dims) - 2)
    squares = build("Pad", build("Mul", x, x), [0, (size - 1) // 2, *spatial, 0, size // 2, *spatial])
    windows = [build.slice(squares, 1, start, start + dims[1]) for start in range(size)]
    total = functools.reduce(lambda left, right: build("Add", left, right), windows)
    base = build("Add", build("Mul", total, attribute(node, "alpha", 1e-4) / size), attribute(node, "bias", 1.0))
    return build("Div", x, build("Pow", base, attribute(node, "beta", 0.75)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Celu", "HardSwish", "Mish", "Selu", "Softsign", "Swish", "ThresholdedRelu"), activation),
    "BatchNormalization": batch_norm,
    "GroupNormalization": group_norm,
    "InstanceNormalization": instance_norm,
    "LRN": local_response_norm,
    "LayerNormalization": layer_norm,
    "LpNormalization": lp_norm,
    "RMSNormalization": rms_norm,
}
