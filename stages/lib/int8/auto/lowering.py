"""Turns DequantizeLinear, an operator and QuantizeLinear into one operator on integers."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import attributes, constant, kind, operand, producer, sole_reader, source
from stages.lib.int8.auto.placement import CLIPPING, MOVING
from stages.lib.int8.auto.writer import bounds
from stages.lib.int8.recipe import Recipe

# ONNX Runtime has integer kernels for these, but does not reach them from QDQ.
_NOT_FUSED = {*CLIPPING, "Max", "Pad", "DepthToSpace", "Expand", "Tile"}
_CONTRIB = {"Add", "Mul", "Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool", "Concat"}


def lower(editor: Editor, integer: Collection[str], recipe: Recipe) -> None:
    everything = recipe.format == "qoperator"
    # On x86 the runtime makes signed pairs unsigned, so a signed tensor between two pairs would stop that.
    direct = MOVING | _NOT_FUSED if everything else _NOT_FUSED if recipe.activation_type == "uint8" else set()
    for node in [node for node in editor.graph if node.name in integer]:
        if kind(node) in direct:
            _run_on_levels(editor, node)
        elif everything and kind(node) in ("Conv", "Gemm", "MatMul", *_CONTRIB):
            _fuse(editor, node)


def _quantized(value: ir.Value | None) -> list[ir.Value | None]:
    """The levels, scale and zero point behind a dequantized value."""
    assert value is not None
    return list(producer(value).inputs)


def _quantizer(value: ir.Value) -> ir.Node:
    reader = sole_reader(value)
    assert reader is not None and kind(reader) == "QuantizeLinear"
    return reader


def _run_on_levels(editor: Editor, node: ir.Node) -> None:
    scale, zero = (np.asarray(constant(value)) for value in _quantized(node.inputs[0])[1:])
    for index in range(len(node.inputs) if kind(node) == "Max" else 1):
        node.replace_input_with(index, _quantized(node.inputs[index])[0])
    if kind(node) in CLIPPING:
        limits = np.iinfo(zero.dtype)
        levels = np.clip(np.rint(np.array(bounds(node)) / scale) + zero, limits.min, limits.max).astype(zero.dtype)
        node.op_type = "Clip"
        node.resize_inputs(3)
        for index, level in enumerate(levels, 1):
            node.replace_input_with(index, editor.store(level, "k"))
    elif kind(node) == "Pad":
        node.resize_inputs(max(3, len(node.inputs)))
        node.replace_input_with(2, editor.store(zero, "k"))
    for value in node.outputs:
        levels_after = _quantizer(value).outputs[0]
        editor.replace(levels_after, value)


def _fuse(editor: Editor, node: ir.Node) -> None:
    op, result, settings = kind(node), node.outputs[0], attributes(node)
    operands = [part for value in node.inputs[: None if op == "Concat" else 2] for part in _quantized(value)]
    bias = _quantized(node.inputs[2])[:1] if op in ("Conv", "Gemm") and operand(node, 2) else []
    if op == "MatMul":
        x, x_scale, x_zero, w, w_scale, w_zero = operands
        fused = editor.add(node, "MatMulInteger", [x, w, x_zero, w_zero], dtype=ir.DataType.INT32)
        widened = editor.add(node, "Cast", [fused], to=ir.DataType.FLOAT.value)
        last = editor.add(node, "Mul", [widened, np.asarray(constant(x_scale)) * np.asarray(constant(w_scale))])
    elif op == "Gemm":
        settings.pop("beta", None)
        fused = last = editor.add(node, "QGemm", [*operands, *bias], **settings)
    else:
        quantizer = _quantizer(result)
        result, grid = quantizer.outputs[0], [source(quantizer, 1), source(quantizer, 2)]
        ordered = [*grid, *operands] if op == "Concat" else [*operands, *grid, *bias]
        fused = last = editor.add(node, f"QLinear{op}", ordered, **settings)
    producer(fused).name, node.name = node.name, None
    if op not in ("Conv", "MatMul"):
        producer(fused).domain = "com.microsoft"
        editor.model.opset_imports["com.microsoft"] = 1
    editor.replace(result, last)
