"""Attention and rotary embeddings, as vision transformers use them, in terms of MatMul, Softmax and arithmetic."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, constant, is_used, operand, shape_of, source
from stages.lib.rewrite.passes import Rule
from stages.prepare.fused import RUNTIME_DOMAIN

_UNDERSTOOD = {"scale", "q_num_heads", "kv_num_heads", "softmax_precision", "is_causal", "softcap"}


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
    ("", "Attention"): attention,
    ("", "RotaryEmbedding"): rotary_embedding,
    (RUNTIME_DOMAIN, "Attention"): packed_attention,
    (RUNTIME_DOMAIN, "MultiHeadAttention"): multi_head_attention,
}
