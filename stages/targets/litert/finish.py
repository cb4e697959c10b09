"""The last passes over a program before it is saved. Each gives a new program."""

from dataclasses import replace

import numpy as np

from stages.lib.declare.errors import listing
from stages.lib.rewrite.stems import StemFold
from stages.lib.step.console import warn
from stages.targets.litert.program import FLOAT, INT8, INT32, Operator, Program, Tensor

FUSED_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_TAKES_AN_ACTIVATION = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL")
_FEW_CHANNELS = 4


def fuse_activations(program: Program) -> Program:
    reads = program.reads()
    operators: list[Operator] = []
    open_results: dict[Tensor, Operator] = {}
    for operator in program.operators:
        x = operator.inputs[0]
        if operator.code in FUSED_ACTIVATIONS and x in open_results and reads[x] == 1:
            open_results[x].outputs = operator.outputs
            open_results[x].options = {**open_results[x].options, "fusedActivationFunction": operator.code}
            continue
        operators.append(replace(operator))
        if operator.code in _TAKES_AN_ACTIVATION:
            open_results[operator.outputs[0]] = operators[-1]
    return replace(program, operators=operators)


def copy_shared_outputs(program: Program) -> Program:
    """A tensor has one name, so an output that is also an input, another output or a constant is copied."""
    operators, outputs = list(program.operators), []
    named = {port.tensor for port in program.inputs}
    for port in program.outputs:
        tensor = port.tensor
        if tensor in named or tensor.data is not None:
            tensor = replace(tensor, data=None)
            shape = Tensor.constant(np.array(tensor.shape, INT32))
            operators.append(Operator("RESHAPE", [port.tensor, shape], [tensor], port.name))
        named.add(tensor)
        outputs.append(replace(port, tensor=tensor))
    return Program(program.inputs, outputs, operators)


def halve_weights(program: Program) -> Program:
    """Stores weights in float16 behind DEQUANTIZE, unless they would overflow or vanish."""
    unfit: list[str] = []
    operators: list[Operator] = []
    widened: dict[Tensor, Tensor] = {}
    for operator in program.operators:
        inputs = list(operator.inputs)
        weights = inputs[1] if operator.code in (*WEIGHTED, "BATCH_MATMUL") else None
        if weights is not None and weights.data is not None and weights.dtype == FLOAT:
            half = _halved(weights.data, 3 if operator.code == "DEPTHWISE_CONV_2D" else 0)
            if half is None:
                unfit.append(operator.node)
            elif weights not in widened:
                widened[weights] = Tensor(weights.shape, FLOAT)
                operators.append(Operator("DEQUANTIZE", [Tensor.constant(half)], [widened[weights]], operator.node))
            inputs[1] = widened.get(weights, weights)
        operators.append(replace(operator, inputs=inputs))
    if unfit:
        warn(f"the weights of {listing(unfit)} do not fit float16, and are stored in float32.")
    return replace(program, operators=operators)


def _halved(weights: np.ndarray, channel_axis: int) -> np.ndarray | None:
    with np.errstate(over="ignore"):
        half = weights.astype(np.float16)
    others = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    # A pruned channel, far smaller than the rest, may go to zero.
    largest = np.maximum(np.abs(weights).max(axis=others, keepdims=True), np.abs(weights).max() / 1024)
    return half if (np.abs(half - weights) <= largest / 1024).all() else None


def fold_stems(program: Program) -> Program:
    """Runs a first convolution on 2x2 blocks of the image, which is several times quicker in XNNPACK's int8."""
    pads = {operator.outputs[0]: operator for operator in program.operators if operator.code == "PAD"}
    result = replace(program, operators=[new for old in program.operators for new in _folded(old, pads) or [old]])
    result.drop_unread()
    return result


def _folded(conv: Operator, pads: dict[Tensor, Operator]) -> list[Operator] | None:
    options = conv.options
    steps = [options.get(key) for key in ("strideH", "strideW", "dilationHFactor", "dilationWFactor")]
    if conv.code != "CONV_2D" or steps != [2, 2, 1, 1] or conv.inputs[0].dtype != INT8:
        return None
    x, weights, bias = conv.inputs
    kernel, result = np.array(weights.shape[1:3]), np.array(conv.outputs[0].shape[1:3])
    before = np.maximum((result - 1) * 2 + kernel - x.shape[1:3], 0) // 2
    if x in pads and not (widths := np.asarray(pads[x].inputs[1].data))[[0, 3]].any():
        x, before = pads[x].inputs[0], before + widths[1:3, 0]
    batch, height, width, channels = x.shape
    fold = StemFold.of(weights.shape[1:3], before, (height, width), conv.outputs[0].shape[1:3])
    if fold is None or channels > _FEW_CHANNELS or channels != weights.shape[3] or kernel.min() < 2:
        return None
    window, before, after = fold.window, fold.before, fold.after
    levels = fold.folded(np.asarray(weights.data).transpose(0, 3, 1, 2)).transpose(0, 4, 5, 2, 3, 1)
    weights = Tensor.constant(levels.reshape(-1, *window, 4 * channels), weights.quantization)

    blocks = replace(x, shape=(batch, height // 2, width // 2, 4 * channels))
    operators = [Operator("SPACE_TO_DEPTH", [x], [blocks], conv.node, {"blockSize": 2})]
    same = (before + after == window - 1).all() and (before == (window - 1) // 2).all()
    if not same and (before + after).any():
        widths = np.array([(0, 0), *zip(before, after, strict=True), (0, 0)], INT32)
        padded = replace(blocks, shape=tuple((blocks.shape + widths.sum(axis=1)).tolist()))
        operators.append(Operator("PAD", [blocks, Tensor.constant(widths)], [padded], conv.node))
    options = {**options, "strideH": 1, "strideW": 1, "padding": "SAME" if same else "VALID"}
    return [*operators, replace(conv, inputs=[operators[-1].outputs[0], weights, bias], options=options)]


FINISHING = (fuse_activations, copy_shared_outputs)
