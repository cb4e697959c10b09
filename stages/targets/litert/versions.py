"""The version of each operator, and the oldest runtime that has them all.

The figures are those of op_version.cc and runtime_version.cc in LiteRT 2.3, for the operators that edgekiln writes. A
runtime that is too old for a version refuses the file, where it might have computed something else.
"""

import math
from dataclasses import replace

from stages.targets.litert.program import FLOAT, INT8, POINTWISE, Operator, Program, Tensor, reshape

# Earlier releases are not told apart.
_OLDEST = (2, 3)
# For int8 input, where it is not 2.
_FOR_INT8 = {
    **dict.fromkeys(("DIV", "HARD_SWISH", "LEAKY_RELU", "PRELU", "QUANTIZE", "RELU_N1_TO_1", "RESHAPE"), 1),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TILE"), 3),
}
_FOR_OTHER_TYPES = {
    "bool": {"ARG_MAX": 3, "ARG_MIN": 3, "GATHER": 3, "PAD": 5, "PADV2": 5, "STRIDED_SLICE": 3, "TRANSPOSE": 3},
    "int32": {"ABS": 5, "SIGN": 2},
    "float16": {"DEQUANTIZE": 3},
}
_FOR_CASTS = {"float16": 5, "float64": 5, "uint16": 4, "int8": 3, "uint32": 2}
_FOR_FIVE_AXES = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "SUB": 3}
# The release of TensorFlow Lite 2 that brought each version, where it is later than `_OLDEST`.
_RELEASES = {
    ("ABS", 2): 4, ("ABS", 5): 12, ("ARG_MAX", 3): 9, ("ARG_MIN", 3): 9, ("ATAN2", 1): 10, ("CAST", 2): 7,
    ("CAST", 3): 8, ("CAST", 4): 9, ("CAST", 5): 12, ("CONV_2D", 5): 4, ("CONV_2D", 6): 9, ("CUMSUM", 1): 4,
    ("DEPTH_TO_SPACE", 2): 5, ("DEQUANTIZE", 5): 7, ("GELU", 1): 9, ("GELU", 2): 9, ("PAD", 4): 6, ("PAD", 5): 20,
    ("PADV2", 4): 6, ("PADV2", 5): 20, ("SIGN", 1): 11, ("SIGN", 2): 12, ("SLICE", 5): 5, ("TILE", 3): 8,
}  # fmt: skip


def version(operator: Operator) -> int:
    code, first, result = operator.code, operator.inputs[0], operator.outputs[0]
    if code == "CONV_2D" and first.shape[3] != operator.inputs[1].shape[3]:
        return 6
    if code == "CONV_2D" and (first.dtype, operator.inputs[1].dtype) == (FLOAT, INT8):
        return 5
    if code == "CAST":
        return max(_FOR_CASTS.get(each.dtype.name, 1) for each in (first, result))
    if code == "TRANSPOSE_CONV" or operator.options.get("halfPixelCenters"):
        return 3
    if code == "RESIZE_NEAREST_NEIGHBOR" and operator.options.get("alignCorners"):
        return 3
    if len(result.shape) > 4 and code in _FOR_FIVE_AXES:
        return _FOR_FIVE_AXES[code]
    if first.dtype == INT8:
        scales = [each.quantization.scales for each in (*operator.inputs, result) if each.quantization]
        if code == "DEQUANTIZE" and len(scales[0]) > 1:
            return 5
        return 3 if code == "MUL" and scales[0][0] * scales[1][0] >= scales[2][0] else _FOR_INT8.get(code, 2)
    if (
        code == "DEPTHWISE_CONV_2D"
        and max(operator.options["dilationHFactor"], operator.options["dilationWFactor"]) > 1
    ):
        return 2
    return _FOR_OTHER_TYPES.get(first.dtype.name, {}).get(code, 1)


def oldest_runtime(program: Program) -> str:
    """A version of TensorFlow Lite, which LiteRT continues."""
    minor = max(_RELEASES.get((each.code, version(each)), _OLDEST[1]) for each in program.operators)
    return f"{_OLDEST[0]}.{minor}.0"


def dense_layers_to_convs(program: Program) -> Program:
    """FULLY_CONNECTED with a scale for each channel needs TensorFlow Lite 2.17 if its input is float. If that is int8,
    its version does not warn a runtime that lacks such scales. Behind a DEQUANTIZE, the GPU accelerator computes
    something else. A 1x1 CONV_2D does the same sums in all of them.
    """
    stored = {each.outputs[0]: each.inputs[0] for each in program.operators if each.code == "DEQUANTIZE"}
    operators: list[Operator] = []
    for operator in program.operators:
        levels = stored.get(operator.inputs[1], operator.inputs[1]) if operator.code == "FULLY_CONNECTED" else None
        if levels is None or levels.dtype != INT8 or levels.data is None:
            operators.append(operator)
            continue
        (x, weights, bias), result, node = operator.inputs, operator.outputs[0], operator.node
        kernel, rows = Tensor.constant(levels.data[:, None, None], levels.quantization), math.prod(x.shape[:-1])
        if weights is not levels:
            operators.append(Operator("DEQUANTIZE", [kernel], [kernel := Tensor(kernel.shape, FLOAT)], node))
        # A float input is rounded for each entry of the batch. An NPU takes no batch.
        places = (rows, 1, 1) if (x.dtype, kernel.dtype) == (FLOAT, INT8) else (1, 1, rows)
        before, after = (replace(each, shape=(*places, each.shape[-1])) for each in (x, result))
        options = POINTWISE | {"fusedActivationFunction": operator.options.get("fusedActivationFunction", "NONE")}
        conv = Operator("CONV_2D", [before, kernel, bias], [after], node, options)
        operators += [reshape(x, before, node), conv, reshape(after, result, node)]
    return program.with_operators(operators)
