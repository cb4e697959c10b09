"""Writes composite operators out in their parts, so that every target sees each layer, and none is left uncounted.

These are the operators that ONNX Runtime's optimizer fuses, and the Attention and rotary embeddings of transformers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Watch
from stages.lib.graph.nodes import (
    attribute,
    attributes,
    constant,
    has_constants,
    is_used,
    operand,
    operands,
    shape_of,
    source,
)
from stages.lib.rewrite.passes import Rule
from stages.prepare.naming import Aliases, inline_functions, write_out

# Where no rule applies, these are replaced with their definition in the ONNX standard, which takes more nodes.
BY_DEFINITION = ("Attention", "CausalConvWithState", "LinearAttention", "RotaryEmbedding")
_DEFINITIONS = "edgekiln.definitions"
RUNTIME_DOMAIN = "com.microsoft"
# The attributes that a fused activation's numbers stand for, in order.
_PARAMETERS = {
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
_UNDERSTOOD = {"scale", "q_num_heads", "kv_num_heads", "softmax_precision", "is_causal", "softcap"}


def expand_composites(model: ir.Model, watch: Watch | None = None) -> Aliases:
    """Needs every tensor's type. The tensors that it adds may have none, so the caller infers shapes again."""
    aliases = write_out(model, RULES, watch)
    for node in list(model.graph):
        if not node.domain and node.op_type in BY_DEFINITION:
            _call_definition(model, node)
    return aliases | inline_functions(model)


def _cast_like(node: ir.Node, build: Builder) -> ir.Value | None:
    """As a plain Cast, it no longer reads an activation, so the cast of a constant can be folded."""
    wanted = source(node, 1).dtype
    return None if wanted is None else build("Cast", source(node), to=int(wanted))


def _batch_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    """With a computed mean and variance, which is how tf2onnx writes Keras's LayerNormalization.

    Every pixel is then a channel, and the scale and the bias are a 1 and a 0 for each. Those are not stored.
    """
    x, scale, bias, mean, variance = operands(node)
    if has_constants(node, 3) or attribute(node, "training_mode") or len(node.outputs) > 1 or x.shape is None:
        return None
    if len({value.dtype for value in operands(node)}) > 1:
        return None
    by_channel = [-1] + [1] * (len(x.shape) - 2)
    spread = build("Sqrt", build("Add", build("Reshape", variance, by_channel), attribute(node, "epsilon", 1e-5)))
    result = build("Div", build("Sub", x, build("Reshape", mean, by_channel)), spread)
    for op_type, value, neutral in (("Mul", scale, 1), ("Add", bias, 0)):
        if (content := constant(value)) is None or (content != neutral).any():
            result = build(op_type, result, build("Reshape", value, by_channel))
    return result


def _call_definition(model: ir.Model, node: ir.Node) -> None:
    """Turns the node into the call of a function that holds the standard's definition of it."""
    opset = model.opset_imports[""]
    # onnx's type stubs lack the methods for definitions that depend on the node.
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    for name, declared in schema.attributes.items():
        if name not in node.attributes and declared.default_value.name:
            node.attributes[name] = ir.serde.deserialize_attribute(declared.default_value)
    if schema.has_context_dependent_function:
        types = [onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type for value in node.inputs]
        content = schema.get_context_dependent_function(
            ir.serde.serialize_node(node).SerializeToString(), [each.SerializeToString() for each in types]
        )
        body = onnx.FunctionProto.FromString(content)
    else:
        body = schema.function_body
    if not body.node:
        return
    body.domain, body.name = _DEFINITIONS, f"{node.op_type}{len(model.functions)}"
    # The definition does not compute the outputs that the node leaves out.
    wanted = {name: value for name, value in zip(body.output, node.outputs, strict=False) if value.name}
    body.output[:] = list(wanted)
    for index, part in enumerate(body.node):
        part.name = f"{node.name}/{part.op_type}_{index}"
    function = ir.serde.deserialize_function(body)
    function.opset_imports[""] = opset
    model.functions[function.identifier()] = function
    model.opset_imports[_DEFINITIONS] = 1
    call = ir.node(
        body.name, node.inputs, attributes(node), domain=_DEFINITIONS, num_outputs=len(wanted), name=node.name
    )
    ir.convenience.replace_nodes_and_values(model.graph, node, [node], [call], list(wanted.values()), call.outputs)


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


def attention(node: ir.Node, build: Builder) -> ir.Value | None:
    """The standard Attention operator, unless it uses a key-value cache or a sliding window."""
    extras = [name for name in node.attributes if name not in _UNDERSTOOD and attribute(node, name) not in (0, -1)]
    query_dims, key_dims = (shape_of(source(node, index)) for index in range(2))
    if extras or _uses_extras(node, range(4, 7)) or not (query_dims and key_dims and query_dims[-1]):
        return None
    is_flat, mask = len(query_dims) == 3, operand(node, 3)
    heads, key_heads = (
        (attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")) if is_flat else (query_dims[1], key_dims[1])
    )
    # A mask that is shorter than the keys counts as padded, which broadcasting would not do.
    if not (heads and key_heads) or (mask is not None and (shape_of(mask) or [0])[-1] != key_dims[-2]):
        return None

    query, key, value = (source(node, index) for index in range(3))
    if is_flat:
        query = _split_heads(query, heads, build)
        key, value = (_split_heads(each, key_heads, build) for each in (key, value))
    if heads != key_heads:
        shared = [head * key_heads // heads for head in range(heads)]
        key, value = (build("Gather", each, shared, axis=1) for each in (key, value))
    head_size = query_dims[-1] // heads if is_flat else query_dims[-1]
    scores = _scores(query, key, attribute(node, "scale", head_size**-0.5), build)
    if cap := attribute(node, "softcap"):
        scores = build("Mul", build("Tanh", build("Div", scores, cap)), cap)
    if mask is not None:
        scores = build("Add", scores, build("Where", mask, 0.0, -math.inf) if mask.dtype == ir.DataType.BOOL else mask)
    if attribute(node, "is_causal"):
        hidden = build("Expand", -math.inf, build("Shape", scores, start=2))
        scores = build("Add", scores, build("Trilu", hidden, np.array(1)))
    result = build("MatMul", build("Softmax", scores, axis=-1), value)
    return _join_heads(result, build) if is_flat else result


def packed_attention(node: ir.Node, build: Builder) -> ir.Value | None:
    """ONNX Runtime's Attention, which also holds the weights that compute the queries, keys and values."""
    weights, bias = constant(operand(node, 1)), constant(operand(node, 2))
    if weights is None or bias is None or _uses_extras(node, (3, 4, 6)) or attribute(node, "do_rotary"):
        return None
    if attribute(node, "unidirectional"):
        return None
    sizes = attribute(node, "qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    ends = np.cumsum(sizes)[:2]
    parts = [
        build("Add", build("MatMul", source(node), matrix), offsets)
        for matrix, offsets in zip(np.split(weights, ends, axis=1), np.split(bias, ends), strict=True)
    ]
    return _runtime_attention(node, parts, sizes[0], build)


def multi_head_attention(node: ir.Node, build: Builder) -> ir.Value | None:
    shapes = [shape_of(value) or [] for value in node.inputs[:3] if value is not None]
    widths = [dims[-1] for dims in shapes if len(dims) == 3 and dims[-1]]
    if len(widths) != 3 or _uses_extras(node, (4, 6, 7, 8, 9)) or attribute(node, "unidirectional"):
        return None
    parts = [source(node, index) for index in range(3)]
    if (bias := operand(node, 3)) is not None:
        ends = np.cumsum([0, *widths]).tolist()
        parts = [build("Add", parts[i], build("Slice", bias, [ends[i]], [ends[i + 1]])) for i in range(3)]
    return _runtime_attention(node, parts, widths[0], build)


def rotary_embedding(node: ir.Node, build: Builder) -> ir.Value | None:
    x, dims = source(node), shape_of(source(node))
    if not dims or not dims[-1]:
        return None
    is_flat, heads = len(dims) == 3, attribute(node, "num_heads")
    head_size = dims[-1] // heads if is_flat else dims[-1]
    rotated = attribute(node, "rotary_embedding_dim") or head_size
    half, positions = rotated // 2, operand(node, 3)
    if is_flat:
        x = build("Reshape", x, [0, 0, heads, head_size])

    def angles(table: ir.Value) -> ir.Value:
        rows = table if positions is None else build("Gather", table, positions)
        return build("Unsqueeze", build("Slice", rows, [0], [half], [-1]), [2 if is_flat else 1])

    cos, sin = angles(source(node, 1)), angles(source(node, 2))
    interleaved = attribute(node, "interleaved")
    spans = ((0, rotated, 2), (1, rotated, 2)) if interleaved else ((0, half, 1), (half, rotated, 1))
    first, second = (build("Slice", x, [start], [stop], [3], [step]) for start, stop, step in spans)
    real = build("Sub", build("Mul", first, cos), build("Mul", second, sin))
    imaginary = build("Add", build("Mul", first, sin), build("Mul", second, cos))
    rest = [build("Slice", x, [rotated], [head_size], [3])] if rotated < head_size else []
    result = build("Concat", real, imaginary, *rest, axis=3)
    if interleaved:
        order = [*(index // 2 + index % 2 * half for index in range(rotated)), *range(rotated, head_size)]
        result = build("Gather", result, order, axis=3)
    return build("Reshape", result, [0, 0, -1]) if is_flat else result


def _uses_extras(node: ir.Node, inputs: Sequence[int]) -> bool:
    """Whether the node has any of these optional inputs, or uses an output beyond its first."""
    return any(operand(node, index) is not None for index in inputs) or any(map(is_used, node.outputs[1:]))


def _runtime_attention(node: ir.Node, parts: list[ir.Value], width: int, build: Builder) -> ir.Value:
    heads = attribute(node, "num_heads")
    query, key, value = (_split_heads(part, heads, build) for part in parts)
    scores = _scores(query, key, attribute(node, "scale") or (width // heads) ** -0.5, build)
    return _join_heads(build("MatMul", build("Softmax", build.biased(scores, operand(node, 5)), axis=-1), value), build)


def _scores(query: ir.Value, key: ir.Value, scale: float, build: Builder) -> ir.Value:
    """The queries are scaled first, since the unscaled product can overflow fp16."""
    return build("MatMul", build("Mul", query, scale), build("Transpose", key, perm=[0, 1, 3, 2]))


def _split_heads(value: ir.Value, heads: int, build: Builder) -> ir.Value:
    return build("Transpose", build("Reshape", value, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def _join_heads(value: ir.Value, build: Builder) -> ir.Value:
    return build("Reshape", build("Transpose", value, perm=[0, 2, 1, 3]), [0, 0, -1])


RULES: dict[tuple[str, str], Rule] = {
    ("", "CastLike"): _cast_like,
    ("", "BatchNormalization"): _batch_norm,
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
    ("", "Attention"): attention,
    ("", "RotaryEmbedding"): rotary_embedding,
    (RUNTIME_DOMAIN, "Attention"): packed_attention,
    (RUNTIME_DOMAIN, "MultiHeadAttention"): multi_head_attention,
}
