"""Activations, normalisations, LSTM and GRU in terms of simpler operators."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import attribute, constant, has_constants, operand, operands, shape, source
from stages.lib.rewrite.fold import as_affine
from stages.lib.rewrite.passes import Rule

SELU_ALPHA, SELU_GAMMA = 1.6732631921768188, 1.0507010221481323
ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}


def activation(node: ir.Node, build: Builder) -> ir.Value:
    x, alpha = source(node), attribute(node, "alpha", SELU_ALPHA if node.op_type == "Selu" else 1.0)
    match node.op_type:
        case "Mish":
            return build("Mul", x, build("Tanh", build("Softplus", x)))
        case "Swish":
            return build("Mul", x, build("Sigmoid", x if alpha == 1 else build("Mul", x, alpha)))
        case "Selu":
            return build("Mul", build("Elu", x, alpha=alpha), attribute(node, "gamma", SELU_GAMMA))
        case "Celu":
            return build("Mul", build("Elu", build("Div", x, alpha)), alpha)
        case "Softsign":
            return build("Div", x, build("Add", build("Abs", x), 1.0))
        case "ThresholdedRelu":
            return build("Where", build("Greater", x, alpha), x, 0.0)
        case _:
            return build("Mul", x, build("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def hard_sigmoid(node: ir.Node, build: Builder) -> ir.Value:
    """Through a clip to 6, which runtimes fuse into the Add or into the layer before."""
    x, slope = source(node), 6 * attribute(node, "alpha", 0.2)
    if not math.isclose(slope, 1, rel_tol=1e-6):
        x = build("Mul", x, slope)
    return build("Mul", build("Clip", build("Add", x, 6 * attribute(node, "beta", 0.5)), 0.0, 6.0), 1 / 6)


def batch_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    """A variance can overflow fp16 where the factor that it leads to does not."""
    dims = shape(source(node))
    if attribute(node, "training_mode", 0) or (affine := as_affine(node, len(dims), math.prod(dims[1:2]))) is None:
        return None
    factor, shift = (part.astype(np.float32).reshape([1, -1] + [1] * (len(dims) - 2)) for part in affine)
    return build("Add", build("Mul", source(node), factor), shift)


def instance_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    x, scale, bias = operands(node)
    if len(shape(x)) in (3, 4) and has_constants(node):
        return None
    return _group_norm(x, scale, bias, shape(x)[1], attribute(node, "epsilon", 1e-5), build)


def group_norm(node: ir.Node, build: Builder) -> ir.Value:
    x, scale, bias = operands(node)
    return _group_norm(x, scale, bias, attribute(node, "num_groups"), attribute(node, "epsilon", 1e-5), build)


def _group_norm(x: ir.Value, scale: ir.Value, bias: ir.Value, groups: int, epsilon: float, build: Builder) -> ir.Value:
    dims = shape(x)
    size = math.prod(dims[1:])
    grouped = build.reshape(x, [dims[0], groups, size // groups])
    ones = np.ones(groups, np.float32)
    normal = build("InstanceNormalization", grouped, ones, 0 * ones, epsilon=epsilon)
    # Opset 18 has a scale for each group, and opset 21 one for each channel.
    count = shape(scale)[0]
    scaled = build("Mul", build.reshape(normal, [dims[0], count, size // count]), build.reshape(scale, [count, 1]))
    return build.reshape(build("Add", scaled, build.reshape(bias, [count, 1])), dims)


def layer_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    """Leaves only a constant scale and bias, of exactly the normalised shape."""
    x, *affine = operands(node)
    axis = attribute(node, "axis", -1)
    dims = shape(x)[axis:]
    if len(node.outputs) > 1 or (has_constants(node) and all(shape(value) == dims for value in affine)):
        return None
    result = build(node.op_type, x, np.ones(dims, np.float32), axis=axis, epsilon=attribute(node, "epsilon", 1e-5))
    for op_type, value in zip(("Mul", "Add"), affine, strict=False):
        result = build(op_type, result, value)
    return result


def rms_norm(node: ir.Node, build: Builder) -> ir.Value:
    x, scale = operands(node)
    rank = len(shape(x))
    mean = build.reduce("ReduceMean", build("Mul", x, x), range(attribute(node, "axis", -1) % rank, rank))
    return build("Mul", build("Div", x, build("Sqrt", build("Add", mean, attribute(node, "epsilon", 1e-5)))), scale)


def lp_norm(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    norm = build.reduce(f"ReduceL{attribute(node, 'p', 2)}", x, [attribute(node, "axis", -1)])
    return build("Div", x, build("Max", norm, float(np.finfo(np.float32).tiny)))


def local_response_norm(node: ir.Node, build: Builder) -> ir.Value:
    x, size = source(node), attribute(node, "size")
    dims = shape(x)
    spatial = [0] * (len(dims) - 2)
    squares = build("Pad", build("Mul", x, x), [0, (size - 1) // 2, *spatial, 0, size // 2, *spatial])
    windows = [build.slice(squares, 1, start, start + dims[1]) for start in range(size)]
    total = functools.reduce(lambda left, right: build("Add", left, right), windows)
    base = build("Add", build("Mul", total, attribute(node, "alpha", 1e-4) / size), attribute(node, "bias", 1.0))
    return build("Div", x, build("Pow", base, attribute(node, "beta", 0.75)))


def recurrent(node: ir.Node, build: Builder) -> Sequence[ir.Value] | None:
    """As text recognisers have them: unrolled, since the length is fixed."""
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


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Celu", "HardSwish", "Mish", "Selu", "Softsign", "Swish", "ThresholdedRelu"), activation),
    "BatchNormalization": batch_norm,
    "GroupNormalization": group_norm,
    "InstanceNormalization": instance_norm,
    "LRN": local_response_norm,
    "LayerNormalization": layer_norm,
    "LpNormalization": lp_norm,
    "RMSNormalization": rms_norm,
    **dict.fromkeys(ACTIVATIONS, recurrent),
}
