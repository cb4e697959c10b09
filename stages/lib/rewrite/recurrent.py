"""LSTM and GRU, as text recognisers have them: unrolled, since the length is fixed."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, constant, operand, shape, source
from stages.lib.rewrite.passes import Rule

ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}


def recurrent(node: ir.Node, build: Builder) -> Sequence[ir.Value] | None:
    if not _is_plain(node):
        return None
    length, batch, _ = shape(source(node))
    directions, _, width = shape(source(node, 2))
    runs = [_run(node, direction, build) for direction in range(directions)]
    steps = build("Concat", *(states[step][0] for step in range(length) for states, _ in runs), axis=0)
    finals = [build("Concat", *parts, axis=0) for parts in zip(*(last for _, last in runs), strict=True)]
    dims = [directions, batch, width]
    return [build.reshape(steps, [length, *dims]), *(build.reshape(final, dims) for final in finals)]


def _is_plain(node: ir.Node) -> bool:
    usual = ACTIVATIONS[node.op_type] * shape(source(node, 1))[0]
    lengths = constant(operand(node, 4))
    return (
        all(value is None or value.const_value is not None for value in node.inputs[1:5])
        and (lengths is None or bool((lengths == shape(source(node))[0]).all()))
        and operand(node, 7) is None
        and attribute(node, "activations", usual) == usual
        and not any(attribute(node, name) for name in ("clip", "input_forget", "layout"))
    )


def _run(node: ir.Node, direction: int, build: Builder) -> tuple[dict[int, list[ir.Value]], list[ir.Value]]:
    """The state after each step, and the last. A state is the hidden values, and then an LSTM's cell."""
    x, given = source(node), constant(operand(node, 3))
    entering, returning = (np.asarray(constant(source(node, index)))[direction].T for index in (1, 2))
    biases = np.zeros((2, returning.shape[1]), np.float32) if given is None else given[direction].reshape(2, -1)
    (length, batch, features), width = shape(x), len(returning)
    entered = build("Add", build("MatMul", build.reshape(x, [length * batch, features]), entering), biases[0])
    cell = (_Lstm if node.op_type == "LSTM" else _Gru)(node, returning, biases[1], build)
    state = [
        build.constant(np.zeros((batch, width), np.float32))
        if (first := operand(node, index)) is None
        else build.reshape(build.slice(first, 0, direction, direction + 1), [batch, width])
        for index in ((5, 6) if node.op_type == "LSTM" else (5,))
    ]
    states = {}
    for step in range(length)[:: -1 if direction or attribute(node, "direction") == "reverse" else 1]:
        state = states[step] = cell(build.slice(entered, 0, step * batch, (step + 1) * batch), *state)
    return states, state


class _Lstm:
    def __init__(self, node: ir.Node, weight: np.ndarray, bias: np.ndarray, build: Builder) -> None:
        self._build, self._width = build, len(weight)
        self._layer = build.constant(weight), build.constant(bias)

    def __call__(self, entered: ir.Value, *state: ir.Value) -> list[ir.Value]:
        build, (hidden, cell) = self._build, state
        sums = build("Add", entered, build("Gemm", hidden, *self._layer))
        gates, candidate = build.several(2, "Split", sums, [3 * self._width, self._width], axis=1)
        admit, emit, retain = build.several(3, "Split", build("Sigmoid", gates), [self._width] * 3, axis=1)
        cell = build("Add", build("Mul", retain, cell), build("Mul", admit, build("Tanh", candidate)))
        return [build("Mul", emit, build("Tanh", cell)), cell]


class _Gru:
    def __init__(self, node: ir.Node, weight: np.ndarray, bias: np.ndarray, build: Builder) -> None:
        self._build, self._width, self._resets_last = build, len(weight), attribute(node, "linear_before_reset", 0)
        self._gates, self._candidate = (
            (build.constant(weight[:, part]), build.constant(bias[part]))
            for part in (slice(2 * self._width), slice(2 * self._width, None))
        )

    def __call__(self, entered: ir.Value, *state: ir.Value) -> list[ir.Value]:
        build, (hidden,) = self._build, state
        gates, candidate = build.several(2, "Split", entered, [2 * self._width, self._width], axis=1)
        gates = build("Sigmoid", build("Add", gates, build("Gemm", hidden, *self._gates)))
        retain, reset = build.several(2, "Split", gates, [self._width] * 2, axis=1)
        if self._resets_last:
            recalled = build("Mul", reset, build("Gemm", hidden, *self._candidate))
        else:
            recalled = build("Gemm", build("Mul", reset, hidden), *self._candidate)
        candidate = build("Tanh", build("Add", candidate, recalled))
        return [build("Add", candidate, build("Mul", retain, build("Sub", hidden, candidate)))]


RULES: dict[str, Rule] = dict.fromkeys(ACTIVATIONS, recurrent)
