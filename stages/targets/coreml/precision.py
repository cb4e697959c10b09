"""`keep_fp32: auto`: finds the ops that fp16 would break, by trying each one on real activations.

An op stays in fp32 if it counts in integers, or if a tensor around it comes near fp16's largest number. Every other op
is run alone in fp16, on exact inputs. Where its result is poor, the ops before it are added one level at a time, and
the smallest region that mends it stays in fp32.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from stages.lib.graph.difference import Difference
from stages.lib.step.parallel import ordered_map
from stages.targets.coreml.features import Arrays
from stages.targets.coreml.interpreter import Interpreter, Values, compute, reads, to_fp16
from stages.targets.coreml.kernels import MOVES
from stages.targets.coreml.tools import Operation, Var, types

# Half of fp16's largest number, since other images may give larger values than the samples.
LARGEST = 65504 / 2
# A number this large stands for infinity, which fp16 can also hold.
INFINITE = 1e38
# The SQNR that an op must keep. Rounding once to fp16 gives about 70 dB.
LEAST_DB = 45
# How many ops upstream to look for the rounding that spoils an op's result.
MAX_DEPTH = 4
STEPS = frozenset({"ceil", "floor", "floor_div", "round", "sign"})
ARITHMETIC = STEPS | {"abs", "add", "mul", "real_div", "sub"}

OVERFLOWS, DEGRADES, INTEGERS = "overflows fp16", "loses precision in fp16", "computes with integers"
Region = tuple[Operation, ...]
"""Ops that stay in fp32 together, in order. The last is the one that is measured."""


def choose_fp32(interpreter: Interpreter, samples: Sequence[Callable[[], Arrays]]) -> dict[Operation, str]:
    """The ops to keep, each with the reason. Without samples, only those that the graph alone shows."""
    kept = dict.fromkeys(_integer_arithmetic(interpreter.ops), INTEGERS)
    peaks: dict[Var, float] = defaultdict(float)
    errors: dict[Operation, Difference] = defaultdict(Difference)
    for sample_peaks, sample_errors in ordered_map(lambda load: _survey(interpreter, load()), samples):
        peaks.update({var: max(peak, peaks[var]) for var, peak in sample_peaks.items()})
        for op, error in sample_errors.items():
            errors[op].merge(error)
    for op in interpreter.ops:
        if any(peaks[var] > LARGEST for var in (*reads(op), *op.outputs)):
            kept.setdefault(op, OVERFLOWS)
    weak = [op for op, error in errors.items() if not _is_accurate(error) and op not in kept]
    for region in _regions_to_keep(interpreter, weak, samples):
        kept.update({op: DEGRADES for op in region if op not in kept})
    return {op: kept[op] for op in interpreter.ops if op in kept}


def _is_accurate(error: Difference) -> bool:
    return error.sqnr_db >= LEAST_DB


def _is_float(var: Var) -> bool:
    return var.dtype == types.fp32


def _survey(interpreter: Interpreter, feeds: Arrays) -> tuple[dict[Var, float], dict[Operation, Difference]]:
    """Each tensor's largest value, and each op's error when it alone is in fp16."""
    values = interpreter.start(feeds)
    peaks = {var: _peak(value) for var, value in values.items() if _is_float(var) and var.op is None}
    errors = {}
    for op in interpreter.steps(values):
        peaks.update({var: _peak(values[var]) for var in op.outputs if _is_float(var)})
        if _is_float(op.outputs[0]) and op.op_type not in MOVES | STEPS:
            errors[op] = _error((op,), values, to_fp16)
    return peaks, errors


def _peak(array: np.ndarray) -> float:
    sizes = np.abs(array)
    peak = float(sizes.max(initial=0))
    return peak if peak < INFINITE else float(sizes.max(initial=0, where=sizes < INFINITE))


def _error(region: Region, exact: Values, inside: Callable[[np.ndarray], np.ndarray]) -> Difference:
    """The error of the region's result when its inputs are rounded to fp16. `inside` is applied to that result."""
    values: Values = {}

    def value_of(var: Var) -> object:
        if var in values:
            return values[var]
        stays = not _is_float(var) or (inside is _unrounded and var.op is not None and var.op.op_type == "const")
        return exact[var] if stays else to_fp16(exact[var])

    for op in region:
        values.update(zip(op.outputs, compute(op, value_of), strict=True))
    result = region[-1].outputs[0]
    expected, actual = exact[result], inside(values[result])
    if _peak(expected) < np.abs(expected).max(initial=0):
        expected = np.where(np.abs(expected) < INFINITE, expected, np.nan)
    return Difference().add(expected, actual)


def _unrounded(array: np.ndarray) -> np.ndarray:
    return array


def _regions_to_keep(
    interpreter: Interpreter, weak: Sequence[Operation], samples: Sequence[Callable[[], Arrays]]
) -> Iterable[Region]:
    """For each op, the fewest ops up to it that make its result accurate in fp32, within `MAX_DEPTH`."""
    order = {op: index for index, op in enumerate(interpreter.ops)}
    regions = {op: _regions(op, order) for op in weak}
    errors: dict[Region, Difference] = defaultdict(Difference)
    for sample_errors in ordered_map(partial(_try_regions, interpreter, regions), samples if weak else ()):
        for region, error in sample_errors.items():
            errors[region].merge(error)
    for tried in regions.values():
        accurate = [region for region in tried if _is_accurate(errors[region])]
        finite = [region for region in tried if not errors[region].broken]
        if accurate or errors[tried[0]].broken:
            yield (accurate or finite or tried[-1:])[0]


def _regions(op: Operation, order: dict[Operation, int]) -> list[Region]:
    members, regions = {op}, [(op,)]
    for _ in range(MAX_DEPTH):
        members |= {var.op for member in members for var in reads(member) if var.op in order and _is_float(var)}
        regions.append(tuple(sorted(members, key=order.__getitem__)))
    return list(dict.fromkeys(regions))


def _try_regions(
    interpreter: Interpreter, regions: dict[Operation, list[Region]], load: Callable[[], Arrays]
) -> dict[Region, Difference]:
    needed = {var for tried in regions.values() for op in tried[-1] for var in (*reads(op), *op.outputs)}
    values, exact, errors = interpreter.start(load()), {}, {}
    for op in interpreter.steps(values):
        exact.update({var: values[var] for var in (*reads(op), *op.outputs) if var in needed})
        errors.update({region: _error(region, exact, _unrounded) for region in regions.get(op, ())})
    return errors


def _integer_arithmetic(ops: Sequence[Operation]) -> list[Operation]:
    """Arithmetic between a cast from integers and a cast back, as PyTorch's division is. fp16 counts only to 2048."""
    casts = [op for op in ops if op.op_type == "cast"]
    after = {op for op in casts if op.x.dtype == types.int32}
    for op in ops:
        if op.op_type in ARITHMETIC and all(var.val is not None or var.op in after for var in reads(op)):
            after.add(op)
    before = {op for op in casts if op.outputs[0].dtype == types.int32}
    for op in reversed(ops):
        if op in after and not before.isdisjoint(op.outputs[0].child_ops):
            before.add(op)
    return [op for op in ops if op in before and op.op_type != "cast" and _is_float(op.outputs[0])]
