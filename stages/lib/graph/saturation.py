"""Which int8 weights are safe on x86 CPUs without VNNI.

Those add the products of two neighbouring inputs in 16 bits, and clip the sum. Inputs reach 255, so it always fits if
the two weights add up to at most 128 either way.
"""

import math

import numpy as np
import onnx_ir as ir

LARGEST_PAIR = 128
# The input that holds the weights. ConvInteger is absent: it multiplies the other way round, which is exact.
_WEIGHT_INPUTS = {"Conv": 1, "Gemm": 1, "MatMul": 1, "MatMulInteger": 1}
_WEIGHT_INPUTS |= {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "MatMulIntegerToFloat": 1}
_WEIGHT_INPUTS |= {"DynamicQuantizeMatMul": 1}


def partners(shape: tuple[int, ...], groups: int = 1) -> np.ndarray:
    """For each weight of one output channel, the index of the weight that it is added to, or -1.

    `shape` has the output channels first. ONNX Runtime's kernels go through the input channels at one place of the
    window, then through those at the next. Its depthwise kernels add no pairs.
    """
    found = np.full(math.prod(shape[1:]), -1)
    if groups == 1 or shape[:2] != (groups, 1):
        order = np.arange(len(found)).reshape(shape[1], -1).T.ravel()
        first, second = order[:-1:2], order[1::2]
        found[first], found[second] = second, first
    return found


def largest_pairs(weights: np.ndarray, groups: int = 1) -> np.ndarray:
    """The largest magnitude of a pair's sum, for each output channel."""
    flat, partner = weights.reshape(len(weights), -1), partners(weights.shape, groups)
    first = np.flatnonzero(partner > np.arange(len(partner)))
    return np.abs(flat[:, first].astype(np.float32) + flat[:, partner[first]]).max(axis=1, initial=0)


def can_saturate(model: ir.Model) -> bool:
    """Whether some input would make one of its layers overflow."""
    for node in model.graph.all_nodes():
        if (weights := _signed_weights(node)) is None or not weights.size or _has_signed_inputs(node):
            continue
        if "Conv" not in node.op_type and not node.attributes.get_int("transB", 0):
            weights = np.swapaxes(weights, -1, -2).reshape(-1, weights.shape[-2])
        if largest_pairs(weights, node.attributes.get_int("group", 1)).max() > LARGEST_PAIR:
            return True
    return False


def _has_signed_inputs(node: ir.Node) -> bool:
    """Signed activations take a slow, exact kernel, except in QDQ, which the runtime makes unsigned on x86."""
    zero_point = node.inputs[2] if node.op_type.startswith("Q") else None
    return zero_point is not None and zero_point.dtype == ir.DataType.INT8


def _signed_weights(node: ir.Node) -> np.ndarray | None:
    value = node.inputs[_WEIGHT_INPUTS[node.op_type]] if node.op_type in _WEIGHT_INPUTS else None
    if value is not None and (source := value.producer()) is not None and source.op_type == "DequantizeLinear":
        value = source.inputs[0]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.dtype == ir.DataType.INT8 and len(tensor.shape) > 1 else None
