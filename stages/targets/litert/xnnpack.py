"""Passes over an int8 program that only make it quicker in XNNPACK. Each gives a new program."""

from dataclasses import replace

import numpy as np

from stages.targets.litert.finish import FUSED_ACTIVATIONS
from stages.targets.litert.program import INT8, INT32, Operator, Program, Tensor, reshape

_FEW_CHANNELS = 4


def add_lone_activations(program: Program) -> Program:
    """XNNPACK takes an int8 RELU only inside another operator, so one that is left goes into an ADD of zero."""
    return replace(program, operators=[*map(inside_add, program.operators)])


def inside_add(operator: Operator) -> Operator:
    x = operator.inputs[0]
    if operator.code not in FUSED_ACTIVATIONS or x.quantization is None:
        return operator
    zero = Tensor.constant(x.quantization.levels(np.zeros([1] * len(x.shape))), x.quantization)
    return Operator("ADD", [x, zero], operator.outputs, operator.node, {"fusedActivationFunction": operator.code})


def fold_stems(program: Program) -> Program:
    """A first convolution with a stride reads its steps along a row as channels, which is only a reshape.

    The kernel pays for each position of the window, however few channels there are.
    """
    pads = {operator.outputs[0]: operator for operator in program.operators if operator.code == "PAD"}
    return program.with_operators([new for old in program.operators for new in _folded(old, pads) or [old]])


def _folded(conv: Operator, pads: dict[Tensor, Operator]) -> list[Operator] | None:
    options = conv.options
    if conv.code != "CONV_2D" or conv.inputs[0].dtype != INT8 or options["dilationWFactor"] > 1:
        return None
    x, weights, bias = conv.inputs
    (batch, _, _, channels), step = x.shape, options["strideW"]
    if channels > _FEW_CHANNELS or channels != weights.shape[3] or min(step, weights.shape[2]) < 2:
        return None
    spans = np.array([(weights.shape[1] - 1) * options["dilationHFactor"] + 1, weights.shape[2]])
    reach = (np.array(conv.outputs[0].shape[1:3]) - 1) * (options["strideH"], step) + spans
    before = np.maximum(reach - x.shape[1:3], 0) // 2
    if x in pads and not (widths := np.asarray(pads[x].inputs[1].data))[[0, 3]].any():
        x, before = pads[x].inputs[0], before + widths[1:3, 0]
    extra = -weights.shape[2] % step
    after = reach + np.array([0, extra]) - before - x.shape[1:3]
    if after[1] < 0:
        return None
    widths = np.array([(0, 0), *zip(before, np.maximum(after, 0), strict=True), (0, 0)], INT32)
    padded = replace(x, shape=tuple((x.shape + widths.sum(axis=1)).tolist())) if widths.any() else x
    blocks = replace(x, shape=(batch, padded.shape[1], padded.shape[2] // step, step * channels))
    levels = np.pad(np.asarray(weights.data), [(0, 0), (0, 0), (0, extra), (0, 0)])
    weights = Tensor.constant(levels.reshape(*levels.shape[:2], -1, step * channels), weights.quantization)
    return [
        *([Operator("PAD", [x, Tensor.constant(widths)], [padded], conv.node)] if widths.any() else []),
        reshape(padded, blocks, conv.node),
        replace(conv, inputs=[blocks, weights, bias], options={**options, "strideW": 1, "padding": "VALID"}),
    ]


def pad_by_rows(program: Program) -> Program:
    """XNNPACK pads a map one pixel at a time, and a matrix a whole row at a time. Equal pads are made once."""
    made: dict[tuple[Tensor, bytes], Tensor] = {}
    operators = []
    for operator in program.operators:
        x, result, node = operator.inputs[0], operator.outputs[0], operator.node
        widths = operator.inputs[1].data if operator.code == "PAD" and len(x.shape) == 4 else None
        if widths is None or widths[3].any() or not widths[2].any():
            operators.append(operator)
            continue
        if (key := (x, widths.tobytes())) not in made:
            rows, made[key] = (
                replace(each, shape=(*each.shape[:2], each.shape[2] * x.shape[3])) for each in (x, result)
            )
            amounts = Tensor.constant(widths[:3] * np.array([[1], [1], [x.shape[3]]], INT32))
            operators += [reshape(x, rows, node), Operator("PAD", [rows, amounts], [made[key]], node)]
        operators.append(reshape(made[key], result, node))
    return replace(program, operators=operators)


QUICKENING = (add_lone_activations, fold_stems, pad_by_rows)
