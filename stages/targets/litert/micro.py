"""Passes that bring an `integer_only` program to the operators that TFLite Micro has. Each gives a new program."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from stages.targets.litert.program import INT8, INT32, Operator, Program, Tensor
from stages.targets.litert.xnnpack import inside_add

MOST_JOINED = 10
LACKING = ("ATAN2", "FLOOR_MOD", "POW", "REDUCE_PROD", "SIGN", "TOPK_V2")
"""Of the operators that may be left in such a program. It has FLOOR_MOD only for floats."""


def _each(program: Program, code: str, rule: Callable[[Operator], Iterable[Operator]]) -> Program:
    return replace(
        program, operators=[new for op in program.operators for new in (rule(op) if op.code == code else [op])]
    )


def tiles_to_joins(program: Program) -> Program:
    def joins(tile: Operator) -> Iterator[Operator]:
        x, result = tile.inputs[0], tile.outputs[0]
        for axis, count in enumerate(np.asarray(tile.inputs[1].data).tolist()):
            if count > 1:
                shape = (*result.shape[: axis + 1], *x.shape[axis + 1 :])
                copies, x = [x] * count, result if shape == result.shape else replace(result, shape=shape)
                yield Operator("CONCATENATION", copies, [x], tile.node, {"axis": axis})

    return _each(program, "TILE", joins)


def narrow_joins(program: Program) -> Program:
    def joins(join: Operator) -> Iterator[Operator]:
        parts, result, axis = join.inputs, join.outputs[0], join.options["axis"]
        while len(parts) > MOST_JOINED:
            groups = [tuple(parts[start : start + MOST_JOINED]) for start in range(0, len(parts), MOST_JOINED)]
            made = {group: group[0] for group in groups}
            for group in (group for group in made if len(group) > 1):
                length = sum(each.shape[axis] for each in group)
                made[group] = replace(result, shape=(*result.shape[:axis], length, *result.shape[axis + 1 :]))
                yield replace(join, inputs=list(group), outputs=[made[group]])
            parts = [made[group] for group in groups]
        yield replace(join, inputs=parts)

    return _each(program, "CONCATENATION", joins)


def add_lone_clips(program: Program) -> Program:
    """It has RELU_N1_TO_1 only inside another operator."""
    return _each(program, "RELU_N1_TO_1", lambda operator: [inside_add(operator)])


def look_up_gelus(program: Program) -> Program:
    """In a table of the 256 results, as LiteRT's own kernel does."""

    def lookup(gelu: Operator) -> Iterator[Operator]:
        x, result = gelu.inputs[0], gelu.outputs[0]
        assert x.quantization and result.quantization
        values = (np.arange(-128, 128) - x.quantization.zero_point) * x.quantization.scales[0]
        if gelu.options.get("approximate"):
            gates = np.tanh(math.sqrt(2 / math.pi) * (values + 0.044715 * values**3))
        else:
            gates = np.array([math.erf(value / math.sqrt(2)) for value in values])
        table = Tensor.constant(result.quantization.levels(values * (1 + gates) / 2), result.quantization)
        levels, places = Tensor(x.shape, INT32), Tensor(x.shape, INT32)
        shift = Tensor.constant(np.full([1] * len(x.shape), -np.iinfo(INT8).min, INT32))
        yield Operator("CAST", [x], [levels], gelu.node)
        yield Operator("ADD", [levels, shift], [places], gelu.node, {"fusedActivationFunction": "NONE"})
        yield Operator("GATHER", [table, places], [result], gelu.node, {"axis": 0})

    return _each(program, "GELU", lookup)


FOR_MICRO = (tiles_to_joins, narrow_joins, add_lone_clips)
"""Besides `look_up_gelus`, which an NPU does better itself."""
