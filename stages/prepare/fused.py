"""Takes apart the operators that ONNX Runtime's optimizer fuses. Quantizers and converters know only the parts."""

import math

import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, attributes, is_used, operand, shape_of, source
from stages.lib.rewrite.passes import Rule

RUNTIME_DOMAIN = "com.microsoft"
# The attributes that a fused activation's numbers stand for, in order.
_PARAMETERS = {
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def fused_conv(node: ir.Node, build: Builder) -> ir.Value:
    settings = {name: value for name, value in attributes(node).items() if not name.startswith("activation")}
    result = build.biased(build("Conv", *filter(None, node.inputs[:3]), **settings), operand(node, 3))
    name, numbers = attribute(node, "activation"), attribute(node, "activation_params", [])
    if name == "Clip":
        return build("Clip", result, *numbers)
    if name == "HardSwish":
        return build("Mul", result, build("HardSigmoid", result, alpha=1 / 6, beta=0.5))
    return build(name, result, **dict(zip(_PARAMETERS.get(name, ()), numbers, strict=False))) if name else result


def fused_gemm(node: ir.Node, build: Builder) -> ir.Value:
    settings = {name: value for name, value in attributes(node).items() if not name.startswith("activation")}
    numbers = {
        key: number
        for key in ("alpha", "beta", "gamma")
        if (number := attribute(node, f"activation_{key}")) is not None
    }
    result, name = build("Gemm", *node.inputs, **settings), attribute(node, "activation")
    return build(name, result, **numbers) if name else result


def fused_matmul(node: ir.Node, build: Builder) -> ir.Value | None:
    shapes = [shape_of(source(node, index)) for index in range(2)]
    if None in shapes:
        return None
    factors = []
    for index, side in enumerate("AB"):
        order = list(range(len(shapes[index] or ())))
        if attribute(node, f"transBatch{side}"):
            order = [*order[1:-1], order[0], order[-1]]
        if attribute(node, f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        value = source(node, index)
        factors.append(value if order == sorted(order) else build("Transpose", value, perm=order))
    product, alpha = build("MatMul", *factors), attribute(node, "alpha", 1.0)
    return product if alpha == 1 else build("Mul", product, alpha)


def gelu(node: ir.Node, build: Builder) -> ir.Value:
    x, is_fast = build.biased(source(node), operand(node, 1)), node.op_type == "FastGelu"
    if build.opset >= 20:
        return build("Gelu", x, approximate="tanh" if is_fast else "none")
    if is_fast:
        cubic = build("Add", x, build("Mul", build("Pow", x, 3.0), 0.044715))
        gate = build("Tanh", build("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = build("Erf", build("Div", x, math.sqrt(2)))
    return build("Mul", build("Mul", x, build("Add", gate, 1.0)), 0.5)


def quick_gelu(node: ir.Node, build: Builder) -> ir.Value:
    """With an alpha of 1, this is the SiLU of most detectors."""
    x, alpha = source(node), attribute(node, "alpha", 1.702)
    return build("Mul", x, build("Sigmoid", x if alpha == 1 else build("Mul", x, alpha)))


def layer_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    """The runtime writes this operator into models of any opset, and the standard has it from 17 on."""
    is_rms, dims = node.op_type.startswith("Simplified"), shape_of(source(node))
    if (build.opset >= 17 and not is_rms) or dims is None or any(map(is_used, node.outputs[1:])):
        return None
    first = attribute(node, "axis", -1) % len(dims) - len(dims)
    return _normalise(
        source(node), source(node, 1), operand(node, 2), first, attribute(node, "epsilon", 1e-5), is_rms, build
    )


def skip_layer_norm(node: ir.Node, build: Builder) -> list[ir.Value | None] | None:
    if any(map(is_used, node.outputs[1:3])):
        return None
    is_rms = "Simplified" in node.op_type
    shift, bias = (None, operand(node, 3)) if is_rms else (operand(node, 3), operand(node, 4))
    total = build("Add", build.biased(source(node), bias), source(node, 1))
    epsilon = attribute(node, "epsilon", 1e-12)
    return [_normalise(total, source(node, 2), shift, -1, epsilon, is_rms, build), None, None, total]


def _normalise(
    x: ir.Value, scale: ir.Value, shift: ir.Value | None, first_axis: int, epsilon: float, is_rms: bool, build: Builder
) -> ir.Value:
    if build.opset >= 17 and not is_rms:
        return build("LayerNormalization", *filter(None, (x, scale, shift)), axis=first_axis, epsilon=epsilon)
    axes = list(range(first_axis, 0))
    centred = x if is_rms else build("Sub", x, build.reduce("ReduceMean", x, axes))
    spread = build("Sqrt", build("Add", build.reduce("ReduceMean", build("Pow", centred, 2.0), axes), epsilon))
    return build.biased(build("Mul", build("Div", centred, spread), scale), shift)


RULES: dict[tuple[str, str], Rule] = {
    (RUNTIME_DOMAIN, "FusedConv"): fused_conv,
    (RUNTIME_DOMAIN, "FusedGemm"): fused_gemm,
    (RUNTIME_DOMAIN, "FusedMatMul"): fused_matmul,
    (RUNTIME_DOMAIN, "TransposeMatMul"): fused_matmul,
    (RUNTIME_DOMAIN, "Gelu"): gelu,
    (RUNTIME_DOMAIN, "BiasGelu"): gelu,
    (RUNTIME_DOMAIN, "FastGelu"): gelu,
    (RUNTIME_DOMAIN, "QuickGelu"): quick_gelu,
    (RUNTIME_DOMAIN, "SkipLayerNormalization"): skip_layer_norm,
    (RUNTIME_DOMAIN, "SkipSimplifiedLayerNormalization"): skip_layer_norm,
    ("", "LayerNormalization"): layer_norm,
    ("", "SimplifiedLayerNormalization"): layer_norm,
}
