"""Passes that give a program the shapes that GPUs take: four axes at most, and constants of their partner's rank.

An operator with more axes runs between two reshapes, which cancel with those of its neighbours. It loses axes that it
does not work along, by merging them with the next one. Inputs and outputs keep their shapes.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stages.targets.litert.program import INT32, Operator, Program, Tensor, reshape

MOST_AXES = 4
BROADCASTING = {
    "ADD", "ATAN2", "DIV", "EQUAL", "FLOOR_MOD", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "LOGICAL_AND",
    "LOGICAL_OR", "MAXIMUM", "MINIMUM", "MUL", "NOT_EQUAL", "POW", "SELECT_V2", "SUB",
}  # fmt: skip
_REDUCING = {"MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "ARG_MAX", "ARG_MIN"}
# Their second input lists axes, or has an entry for each axis.
_LISTING_AXES, _FOR_EACH_AXIS = {*_REDUCING, "CUMSUM"}, {"SLICE", "STRIDED_SLICE", "PAD", "PADV2", "MIRROR_PAD", "TILE"}

Shape = tuple[int, ...]


def full_rank_constants(program: Program) -> Program:
    """With shorter ones, LiteRT's GPU accelerator computes something else in some graphs, and raises nothing."""

    def widened(operator: Operator) -> Operator:
        rank = len(operator.outputs[0].shape)
        inputs = [each if each.data is None else _as(each, _of_rank(each.shape, rank)) for each in operator.inputs]
        return replace(operator, inputs=inputs)

    return replace(program, operators=[widened(op) if op.code in BROADCASTING else op for op in program.operators])


def at_most_four_axes(program: Program) -> Program:
    operators: list[Operator] = []
    for operator in program.operators:
        rank = max(len(tensor.shape) for tensor in (*operator.inputs, *operator.outputs))
        if rank <= MOST_AXES or operator.code == "RESHAPE":
            operators.append(operator)
        else:
            operators += _transposes(operator) if operator.code == "TRANSPOSE" else _with_merged_axes(operator, rank)
    return join_reshapes(replace(program, operators=operators))


def join_reshapes(program: Program) -> Program:
    """A reshape reads what the first of a run of them read, and goes if that tensor is there in its shape already."""
    origins: dict[Tensor, Tensor] = {}
    same: dict[Tensor, Tensor] = {}
    made: dict[tuple[Tensor, Shape], Tensor] = {}
    operators, results = [], {port.tensor for port in program.outputs}
    for operator in program.operators:
        inputs, result = [same.get(tensor, tensor) for tensor in operator.inputs], operator.outputs[0]
        if operator.code == "RESHAPE":
            inputs[0] = origins[result] = origins.get(inputs[0], inputs[0])
            if result not in results:
                made[inputs[0], inputs[0].shape] = inputs[0]
                same[result] = made.setdefault((inputs[0], result.shape), result)
        operators.append(replace(operator, inputs=inputs))
    return program.with_operators(operators)


def _as(tensor: Tensor, shape: Shape) -> Tensor:
    return replace(tensor, shape=shape, data=None if tensor.data is None else tensor.data.reshape(shape))


def _of_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _between_reshapes(operator: Operator, shapes: list[Shape], count: int) -> Iterator[Operator]:
    """`shapes` are for its first `count` inputs, and then for its outputs."""
    old = [*operator.inputs[:count], *operator.outputs]
    new = [_as(tensor, shape) for tensor, shape in zip(old, shapes, strict=True)]
    yield from (reshape(a, b, operator.node) for a, b in zip(old[:count], new, strict=False) if a.data is None)
    yield replace(operator, inputs=[*new[:count], *operator.inputs[count:]], outputs=new[count:])
    yield from (reshape(b, a, operator.node) for a, b in zip(old[count:], new[count:], strict=True))


def _with_merged_axes(operator: Operator, rank: int) -> Iterator[Operator]:
    code, x, options = operator.code, operator.inputs[0], dict(operator.options)
    if code == "GATHER":
        yield from _flat_gather(operator)
        return
    count = 1 if code in (*_LISTING_AXES, *_FOR_EACH_AXIS, "TOPK_V2") else len(operator.inputs)
    arguments = [np.asarray(each.data) for each in operator.inputs[count:]]
    shapes = [_of_rank(each.shape, rank) for each in (*operator.inputs[:count], *operator.outputs)]
    worked = _worked_axes(operator, rank)
    if code in _REDUCING:
        shapes[1] = tuple(1 if axis in worked else length for axis, length in enumerate(x.shape))

    while len(shapes[0]) > MOST_AXES:
        # The first axis goes last, since older delegates need one size of batch throughout.
        axes = (*range(1, len(shapes[0])), 0)
        if (axis := next((each for each in axes if _can_go(each, shapes, worked)), None)) is None:
            yield operator
            return
        shapes = [_without(axis, shape) for shape in shapes]
        worked = {each - (each > axis) for each in worked}
        if code in _FOR_EACH_AXIS:
            arguments = [np.delete(each, axis, 0) if each.ndim else each for each in arguments]
            if mask := options.get("endMask"):
                options["endMask"] = mask & ((1 << axis) - 1) | mask >> (axis + 1) << axis

    if code == "SLICE":
        arguments[1] = np.array(shapes[1], INT32)
    elif code == "STRIDED_SLICE":
        arguments[1] = np.where([axis in worked for axis in range(MOST_AXES)], arguments[1], shapes[0]).astype(INT32)
    elif code in _LISTING_AXES:
        arguments[0] = np.array(sorted(worked), INT32).reshape(arguments[0].shape)
    elif code == "CONCATENATION":
        (options["axis"],) = worked
    if code in _REDUCING and not options.get("keepDims"):
        shapes[1] = tuple(length for axis, length in enumerate(shapes[1]) if axis not in worked)
    constants = [_with_data(each, data) for each, data in zip(operator.inputs[count:], arguments, strict=True)]
    merged = replace(operator, inputs=[*operator.inputs[:count], *constants], options=options)
    yield from _between_reshapes(merged, shapes, count)


def _with_data(tensor: Tensor, data: np.ndarray) -> Tensor:
    return Tensor.constant(data, tensor.quantization)


def _worked_axes(operator: Operator, rank: int) -> set[int]:
    code, x = operator.code, operator.inputs[0]
    if code in _LISTING_AXES:
        return set(np.ravel(np.asarray(operator.inputs[1].data)).tolist())
    if code in _FOR_EACH_AXIS:
        steps = np.asarray(operator.inputs[3].data) if code == "STRIDED_SLICE" else [1] * rank
        return {axis for axis in range(rank) if x.shape[axis] != operator.outputs[0].shape[axis] or steps[axis] != 1}
    if code == "CONCATENATION":
        return {operator.options["axis"]}
    return set(range(rank - {"SOFTMAX": 1, "TOPK_V2": 1, "BATCH_MATMUL": 2}.get(code, 0), rank))


def _can_go(axis: int, shapes: list[Shape], worked: set[int]) -> bool:
    if axis in worked or all(shape[axis] == 1 for shape in shapes):
        return axis not in worked
    pairs = {shape[axis : axis + 2] for shape in shapes} - {(1, 1)}
    return axis + 1 < len(shapes[0]) and axis + 1 not in worked and len(pairs) == 1


def _without(axis: int, shape: Shape) -> Shape:
    rest = shape[axis + 1 :]
    return (*shape[:axis], *(shape[axis] * length for length in rest[:1]), *rest[1:])


def _flat_gather(operator: Operator) -> Iterator[Operator]:
    (x, indices), axis = operator.inputs, operator.options["axis"]
    before, after, count = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]), math.prod(indices.shape)
    shapes = [(1, before, x.shape[axis], after), (count,), (1, before, count, after)]
    return _between_reshapes(replace(operator, options={"axis": 2}), shapes, 2)


def _transposes(operator: Operator) -> Iterator[Operator]:
    """One, if the axes move in at most four runs. Otherwise each brings the next run forward, until that holds."""
    x, result = operator.inputs[0], operator.outputs[0]
    lengths = x.shape
    wanted = [axis for axis in np.asarray(operator.inputs[1].data).tolist() if lengths[axis] != 1]
    order = sorted(wanted)
    while order != wanted:
        step = wanted
        if len(_runs(order, wanted)) > MOST_AXES:
            run = next(run for run in _runs(order, wanted) if order.index(run[0]) != wanted.index(run[0]))
            placed = wanted[: wanted.index(run[0])] + run
            step = placed + [axis for axis in order if axis not in placed]
        runs = _runs(order, step)
        stored, extra = sorted(runs, key=lambda run: order.index(run[0])), MOST_AXES - len(runs)
        before, after = (
            _as(x, _of_rank(tuple(math.prod(lengths[axis] for axis in run) for run in each), MOST_AXES))
            for each in (stored, runs)
        )
        permutation = np.array([*range(extra), *(extra + stored.index(run) for run in runs)], INT32)
        yield reshape(x, before, operator.node)
        yield replace(operator, inputs=[before, Tensor.constant(permutation)], outputs=[after])
        x, order = after, step
    yield reshape(x, result, operator.node)


def _runs(order: list[int], wanted: list[int]) -> list[list[int]]:
    """`wanted`, in runs of axes that are neighbours in `order` too."""
    runs: list[list[int]] = []
    for axis in wanted:
        if not runs or order.index(axis) != order.index(runs[-1][-1]) + 1:
            runs.append([])
        runs[-1].append(axis)
    return runs
