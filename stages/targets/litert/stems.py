"""Runs a first convolution on 2x2 blocks of the image, which is several times quicker in XNNPACK's int8."""

from dataclasses import replace

import numpy as np

from stages.lib.rewrite.stems import StemFold
from stages.targets.litert.program import INT8, INT32, Operator, Program, Tensor

_FEW_CHANNELS = 4


def with_folded_stems(program: Program) -> Program:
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
