"""Operators written in terms of simpler ones, for the targets that convert a graph. Results do not change.

Mobile runtimes take at most five axes, and windowed or deformable attention uses six. So an operator on more axes is
also done on fewer, between reshapes. The reshapes of neighbouring operators then cancel.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from stages.lib.graph.builder import Builder, Editor, origin_of
from stages.lib.graph.nodes import (
    attribute_values,
    has_constants,
    integers,
    is_static,
    is_used,
    operands,
    reduced_axes,
    shape,
    source,
)
from stages.lib.rewrite import arithmetic, composites, layout, sampling, windows
from stages.lib.rewrite.passes import Pass, Rule, apply_rule

SHARED_RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **composites.RULES,
    **layout.RULES,
    **sampling.RULES,
    **windows.RULES,
}
MAX_RANK = 5
ELEMENTWISE = frozenset({
    "Abs", "Acos", "Add", "And", "Asin", "Atan", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp",
    "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log",
    "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt",
    "Sub", "Tan", "Tanh", "Where", "Xor",
})  # fmt: skip
REDUCTIONS = frozenset({"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"})


def decomposition(rules: Mapping[str, Rule]) -> Pass[Editor]:
    """A pass that applies these rules, by operator, to every node and to the nodes that they build.

    A node that no rule can mend is left as it is, for the target to report.
    """

    def decompose(editor: Editor) -> None:
        editor.tidy()
        pending = list(reversed(editor.graph))
        while pending:
            node = pending.pop()
            if not editor.is_free(node, node.op_type) or not _has_static_shapes(node):
                continue
            for rule in filter(None, (rules.get(node.op_type), lower_rank)):
                if (added := apply_rule(editor, rule, node, origin_of(node))) is not None:
                    pending += reversed(added)
                    break
        editor.tidy()

    return decompose


def _has_static_shapes(node: ir.Node) -> bool:
    """An output that the model leaves out has no name."""
    results = [value for value in node.outputs if is_used(value) or (value.name and value is node.outputs[0])]
    return all(map(is_static, (*operands(node), *results)))


def has_too_many_axes(node: ir.Node) -> bool:
    return any(is_static(value) and len(shape(value)) > MAX_RANK for value in (*operands(node), *node.outputs))


def lower_rank(node: ir.Node, build: Builder) -> Sequence[ir.Value] | None:
    if not has_too_many_axes(node) or (results := _lowered(node, build)) is None:
        return None
    return [build.reshape(result, shape(output)) for result, output in zip(results, node.outputs, strict=True)]


def _lowered(node: ir.Node, build: Builder) -> Sequence[ir.Value] | None:
    x, op_type = source(node), node.op_type
    settings = attribute_values(node)
    axis = settings.get("axis", -1 if op_type == "Softmax" else 0)
    if op_type in ELEMENTWISE or op_type == "MatMul":
        merged = _merge_broadcast(node, 2 if op_type == "MatMul" else 0, build)
        return None if merged is None else [build(op_type, *merged, **settings)]
    if op_type == "Transpose":
        return [_transpose(x, settings.get("perm") or [*range(len(shape(x)))][::-1], build)]
    if op_type in ("Concat", "Softmax"):
        return [build(op_type, *(_around(value, shape(value), axis, build) for value in operands(node)), axis=1)]
    if op_type == "Gather":
        indices = build.reshape(source(node, 1), [math.prod(shape(source(node, 1)))])
        return [build(op_type, _around(x, shape(x), axis, build), indices, axis=1)]
    if op_type == "Split":
        return build.several(len(node.outputs), op_type, _around(x, shape(x), axis, build), node.inputs[1], axis=1)
    if op_type in (*REDUCTIONS, "Slice", "Tile") and has_constants(node):
        return [_axis_by_axis(node, build)]
    return None


def _around(value: ir.Value, dims: list[int], axis: int, build: Builder) -> ir.Value:
    """Reshapes the tensor to three axes: all those before `axis`, `axis` itself, and all those after it."""
    axis %= len(dims)
    return build.reshape(value, [math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])])


def _axis_by_axis(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    dims = shape(x)
    changes: list[tuple[int, list[list[int]]]]
    if node.op_type == "Slice":
        starts, stops = integers(node, 1), integers(node, 2)
        axes, steps = integers(node, 3, range(len(starts))), integers(node, 4, [1] * len(starts))
        changes = [(axis, [[starts[at]], [stops[at]], [1], [steps[at]]]) for at, axis in enumerate(axes)]
    elif node.op_type == "Tile":
        changes = [(axis, [[1, times, 1]]) for axis, times in enumerate(integers(node, 1)) if times != 1]
    else:
        changes = [(axis, []) for axis in reduced_axes(node)]
    for axis, arguments in changes:
        x = _around(x, dims, axis, build)
        x = build(node.op_type, x, *arguments) if arguments else build.reduce(node.op_type, x, [1])
        dims[axis] = shape(x)[1]
    return x


def _merge_broadcast(node: ir.Node, kept: int, build: Builder) -> list[ir.Value] | None:
    """Joins neighbouring axes along which the same operands broadcast. The last `kept` axes stay as they are."""
    result, values = shape(node.outputs[0]), operands(node)
    aligned = [[1] * (len(result) - len(shape(value))) + shape(value) for value in values]
    free = len(result) - kept
    axes = [axis for axis in range(free) if result[axis] != 1]
    groups = [list(run) for _, run in itertools.groupby(axes, lambda axis: [dims[axis] == 1 for dims in aligned])]
    if len(groups) + kept > MAX_RANK:
        return None
    return [
        value
        if len(shape(value)) <= kept
        else build.reshape(value, [math.prod(dims[axis] for axis in group) for group in groups] + dims[free:])
        for value, dims in zip(values, aligned, strict=True)
    ]


def _transpose(x: ir.Value, order: list[int], build: Builder) -> ir.Value:
    dims = shape(x)
    real = [axis for axis, length in enumerate(dims) if length != 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in order if axis in real):
        if runs and real.index(axis) == real.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    current = sorted(runs)

    def size(part: Sequence[list[int]]) -> int:
        return math.prod(dims[axis] for run in part for axis in run)

    if len(runs) <= MAX_RANK:
        return build.transpose(build.reshape(x, [size([run]) for run in current]), [current.index(run) for run in runs])
    for place, run in enumerate(runs):
        if (found := current.index(run)) != place:
            parts = [current[:place], current[place:found], [run], current[found + 1 :]]
            x = build.transpose(build.reshape(x, [size(part) for part in parts]), [0, 2, 1, 3])
            current.insert(place, current.pop(found))
    return x
