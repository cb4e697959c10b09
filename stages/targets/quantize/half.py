"""`mode: fp16`: half-precision weights and arithmetic behind float32 inputs and outputs."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
from onnxruntime.transformers.float16 import convert_float_to_float16

from stages.lib.graph.calibrator import TensorStatistics
from stages.lib.graph.nodes import constant, name_of

LARGEST = float(np.finfo(np.float16).max)


def overflowing(model: ir.Model, statistics: Mapping[str, TensorStatistics]) -> dict[str, str]:
    """The nodes whose constants pass fp16's limit, or whose activations come within half of it."""

    def overflows(value: ir.Value) -> bool:
        if (seen := statistics.get(name_of(value))) is not None:
            return max(-seen.low, seen.high) > LARGEST / 2
        array = constant(value)
        return array is not None and array.dtype == np.float32 and bool(np.any(np.abs(array) > LARGEST))

    return {
        name_of(node): "its values would overflow fp16"
        for node in model.graph
        if any(overflows(value) for value in (*node.inputs, *node.outputs) if value is not None)
    }


def to_half(model: ir.Model, excluded: Collection[str]) -> ir.Model:
    proto = convert_float_to_float16(
        ir.to_proto(model), keep_io_types=True, disable_shape_infer=True, node_block_list=sorted(excluded)
    )
    half = ir.from_proto(proto)
    _join_float_nodes(half.graph)
    half.graph.sort()
    return half


def _join_float_nodes(graph: ir.Graph) -> None:
    """The converter casts down and up again between two float nodes, which is where a large value overflows."""
    for up in list(graph):
        value = up.inputs[0] if _casts_to(up, ir.DataType.FLOAT) else None
        down = None if value is None else value.producer()
        if down is None or not _casts_to(down, ir.DataType.FLOAT16):
            continue
        original = down.inputs[0]
        if original is not None and original.dtype == ir.DataType.FLOAT:
            up.replace_input_with(0, original)
            up.op_type = "Identity"
            up.attributes.clear()


def _casts_to(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes["to"].value == dtype
