"""Whether two runs of a model gave the same outputs. It needs only numpy, so that it also runs on a device.

1. Rows that a TopK or an NMS picked are paired one to one, nearest first, over all the outputs that share those rows.
2. Each output is split into fields: the slices along its first or its last axis, whichever differ more in size. A
   detector's fields are x, y, width, height and a score for each class.
3. Each field's error is taken as a share of that field's own scale, so pixels cannot hide a wrong score. So is the
   error of all probabilities together, and of all other fields together, which chance moves less.

INT8 kernels round a few values the other way, and those differences grow until two runs of one network are about as
far from each other as from float. So where the float outputs are given too, each run's distance from them is compared.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stages.lib.graph.difference import Difference, padded_alike

Outputs = Mapping[str, np.ndarray]
Arrays = dict[str, np.ndarray]

# With fewer values than this a field has no scale of its own, and with more fields than this they are of one family.
_FEW_VALUES, _FEW_FIELDS, _FEW_ROWS = 32, 8, 8
# Values this large are not logits, so those between 0 and 1 beside them are another kind of thing.
_PIXELS = 16
# The worst of many fields is further off, by chance, than all of them together.
_ONE_FIELD = 2.0
# From this many samples on, leaving out a field's worst one may take up to half off its mean error.
_ENOUGH_SAMPLES = 4
# In float, a field's scale is this many times its range, and at most the range of the whole output.
_SMALL_FIELD = 5.0
# An axis that is longer than this, beside one that is not, counts anchors or places.
_MOST_FIELDS = 512
_ROWS_AT_ONCE, _COLUMNS_TO_PAIR_BY = 1024, 128
# This share of picked rows, the first, holds the answer, so a score leaves none of them out.
_LEADING_ROWS = 0.25
# Masks hold the largest float in place of infinity.
_HUGE = 1e38


@dataclass(frozen=True)
class Tolerance:
    share: float
    """The error that a part may have, as a share of its scale."""
    each_value: bool = False
    """Whether that holds for each value against the part's range, or for the mean error against the part's spread."""
    negligible: float = 0.0
    """An error in a probability that does not count. A map may be all but 0, and is then mostly rounding."""
    stray_values: float = 0.0
    """With `each_value`, the share of an output that may be anything, as it is after a threshold."""
    stray_rows: float = 0.0
    """The share of picked rows that may be others."""
    rounding: float = 1.5
    """Given the float outputs, how many times as far from them as the expected outputs the actual ones may be."""


FLOAT = Tolerance(1e-3, each_value=True, negligible=1e-6)
"""For two computations in float32."""
ROUNDED = Tolerance(0.2, negligible=0.01, stray_rows=0.25)
"""For two runs of an INT8 or fp16 network, on different kernels."""
AS_ACCURATE = Tolerance(0.03, negligible=0.01, stray_rows=0.25)
"""For the same, where the float outputs are given as `exact`."""


@dataclass(frozen=True)
class Finding:
    """The part of one output that is nearest to its limit, or furthest beyond it."""

    output: str
    part: str
    """Such as `[..., 4]`. It is empty for the whole output."""
    error: float
    limit: float
    """Both are shares of the part's scale."""
    difference: Difference
    """Of the whole output from the expected one, with rows paired."""
    fault: str = ""
    """What is wrong, where no figure says it."""

    @property
    def passed(self) -> bool:
        return not self.fault and self.error <= self.limit

    def __str__(self) -> str:
        where = f"{self.output!r}{self.part}"
        return f"{where} {self.fault or f'is off by {self.error:.3g} of its scale, and the limit is {self.limit:.3g}'}"


def compare(
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    tolerance: Tolerance,
    *,
    exact: Sequence[Outputs] | None = None,
    picked: Collection[str] = (),
) -> list[Finding]:
    """One finding for each expected output, over all the samples.

    `exact` holds the float model's outputs, and `picked` names the outputs whose rows a TopK or an NMS chose.
    """
    runs: dict[str, list[list[np.ndarray]]] = {name: [] for name in expected[0]}
    differences = {name: Difference() for name in runs}
    faults = {name: fault for name in runs if (fault := _misfit(name, expected, actual, exact, tolerance, picked))}
    for index, (every, given) in enumerate(zip(expected, actual, strict=True)):
        meant = {name: array for name, array in every.items() if name in given}
        truth = meant if exact is None else {name: exact[index][name] for name in meant}
        pairs = _paired(meant, given, picked, tolerance, faults)
        errors, allowed = (
            (pairs, {}) if exact is None else (_paired(truth, run, picked, tolerance, {}) for run in (given, meant))
        )
        for name, pair in pairs.items():
            differences[name].add(*pair)
            known = name in errors and name in allowed
            runs[name].append([*errors[name], *allowed[name]] if known else [*pair, pair[0], pair[0]])
    # One row in place of another is a large error, and a matter of chance.
    for_rows = tolerance if tolerance.each_value else replace(tolerance, share=max(tolerance.share, ROUNDED.share))
    findings = []
    for name, difference in differences.items():
        fault = faults.get(name, "holds NaN or infinity" if difference.broken else "")
        may_count = name in picked and len(picked) > 1
        parts = [] if fault else _parts(runs[name], for_rows if name in picked else tolerance, may_count)
        part, error, limit = max(parts, key=lambda each: each[1] / (each[2] or 1e-30), default=("", 0.0, 0.0))
        findings.append(Finding(name, part, error, limit, difference, fault))
    return findings


def lined_up(expected: Outputs, actual: Outputs, picked: Collection[str]) -> tuple[Arrays, Arrays]:
    """With picked rows in pairs, less the furthest few that are not among the first.

    Rows that are not ranked as expected, or that hold NaN, stay where they are.
    """
    pairs = {name: padded_alike(name, expected[name], actual[name]) for name in expected if name in picked}
    faults: dict[str, str] = {}

    def side(index: int) -> Arrays:
        return {name: pair[index] for name, pair in pairs.items()}

    paired = _paired(side(0), side(1), picked, ROUNDED, faults, _LEADING_ROWS)
    if not faults and not any(Difference().add(*pair).broken for pair in pairs.values()):
        pairs |= paired
    return {**expected, **side(0)}, {**actual, **side(1)}


def _misfit(
    name: str,
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    exact: Sequence[Outputs] | None,
    tolerance: Tolerance,
    picked: Collection[str],
) -> str:
    """What is wrong with an output's shapes. Rounding may change the number of picked rows a little, on the whole."""
    if any(name not in given for given in actual):
        return "is missing"
    worst, gap, spare = "", 0, 1.0
    for meant, given, truth in zip(expected, actual, exact or expected, strict=True):
        ours, theirs = np.shape(meant[name]), np.shape(given[name])
        changed = [axis for axis, sizes in enumerate(zip(ours, theirs, strict=False)) if sizes[0] != sizes[1]]
        if ours != theirs:
            worst = f"has the shape {list(theirs)} in place of {list(ours)}"
            if name not in picked or not tolerance.stray_rows or len(ours) != len(theirs) or len(changed) > 1:
                return worst
            gap += abs(ours[changed[0]] - theirs[changed[0]])
        if name in picked and ours:
            lost = sum(abs(size - other) for size, other in zip(ours, np.shape(truth[name]), strict=False))
            rows = ours[changed[0]] if changed else next((size for size in ours[:-1] if size != 1), 1)
            spare += tolerance.stray_rows * rows + _ONE_FIELD * tolerance.rounding * lost
    return worst if gap > spare else ""


def _paired(
    first: Outputs,
    second: Outputs,
    picked: Collection[str],
    tolerance: Tolerance,
    faults: dict[str, str],
    leading: float = 0,
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each output of both runs, in one shape and one order. Those that cannot be paired are left out."""
    pairs = {name: (np.asarray(first[name]), np.asarray(second[name])) for name in first}
    rows = {name: pair for name, pair in pairs.items() if name in picked and pair[0].ndim == pair[1].ndim > 0}
    axis, tables = _row_axis([*rows.values()]), dict[tuple[int, int], list[str]]()
    for name, (one, other) in rows.items():
        if one.ndim > axis and one.shape[axis + 1 :] == other.shape[axis + 1 :]:
            tables.setdefault((one.shape[axis], other.shape[axis]), []).append(name)
    for counts, names in tables.items():
        if counts == (1, 1):
            continue
        sides = [[_rows(pairs[name][side], axis) for name in names] for side in (0, 1)]
        *kept, in_order = _pair_rows(sides[0], sides[1], tolerance, leading)
        for name, one, other in zip(names, *sides, strict=True):
            pairs[name] = one[kept[0]], other[kept[1]]
            if not in_order:
                faults.setdefault(name, "does not have its rows in the order of their scores")
    return {name: pair for name, pair in pairs.items() if pair[0].shape == pair[1].shape}


def _row_axis(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> int:
    """1 if the picked outputs start with a batch, and else 0. A lone integer is a count, and has no rows."""
    arrays = [array for pair in pairs if pair[0].size != 1 or pair[0].dtype.kind == "f" for array in pair]
    if not arrays or min(array.ndim for array in arrays) < 2 or len({len(array) for array in arrays}) > 1:
        return 0
    alike = len({array.shape[1] for array in arrays}) == 1
    if max(array.ndim for array in arrays) > 2:
        return int(alike or len(arrays[0]) == 1)
    return int(alike and any(array.dtype.kind != "f" for array in arrays))


def _rows(array: np.ndarray, axis: int) -> np.ndarray:
    """As rows x values, so that a lone score too is a field, and a row is not."""
    return array.reshape(math.prod(array.shape[: axis + 1]), *(array.shape[axis + 1 :] or [1]))


def _pair_rows(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray], tolerance: Tolerance, leading: float
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The positions of the rows to compare in each run, and whether the second is ranked as the first is.

    The `leading` share of the rows is compared however far off it is.
    """
    if not len(first[0]) or not len(second[0]):
        return np.zeros(0, int), np.zeros(0, int), True
    left, right = (np.hstack([_columns(array) for array in side]) for side in (first, second))
    is_float = np.concatenate([np.full(_columns(array).shape[1], array.dtype.kind == "f") for array in first])
    spreads = np.abs(left - left.mean(axis=0)).mean(axis=0) + np.abs(left).mean(axis=0) / 64 + 1e-30
    found = []
    for start in range(0, min(len(left), len(right)), _ROWS_AT_ONCE):
        ours, theirs = left[start : start + _ROWS_AT_ONCE], right[start : start + _ROWS_AT_ONCE]
        costs = np.zeros((len(ours), len(theirs)))
        for column, spread in enumerate(spreads):
            gaps = np.abs(ours[:, column, None] - theirs[:, column])
            costs += gaps / spread if is_float[column] else gaps > 0
        found += [(cost, start + row, start + other) for cost, row, other in _nearest_first(costs)]
    found.sort(key=lambda each: (each[1] >= leading * len(left), each))
    spare = int(tolerance.stray_rows * len(left)) - (len(left) - len(found))
    rows, others = np.array([each[1:] for each in found[: len(found) - max(spare, 0)]]).T

    # Scores are the floats that only fall. A row whose score ties with the last one may have lost its place to another.
    falling = is_float & (np.diff(left, axis=0) <= 0).all(axis=0) & (len(left) >= _FEW_ROWS)
    falling &= (np.diff(left, axis=0) < 0).sum(axis=0) >= _FEW_ROWS - 1
    if not falling.any():
        return rows, others, True
    scores, given = left[:, falling.argmax()], right[:, falling.argmax()]
    tie = FLOAT.share * (scores[0] - scores[-1])
    safe = scores[rows] > scores[-1] + tie
    return rows[safe], others[safe], bool((np.diff(given) <= tie).all())


def _columns(rows: np.ndarray) -> np.ndarray:
    flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return np.nan_to_num(flat[:, :: flat.shape[1] // _COLUMNS_TO_PAIR_BY + 1].astype(np.float64), posinf=0, neginf=0)


def _nearest_first(costs: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """Pairs the rows and columns that are each other's nearest, again and again. Equal rows keep their places."""
    rows, columns = np.arange(costs.shape[0]), np.arange(costs.shape[1])
    costs = costs + 1e-9 * np.abs(rows[:, None] - columns)
    while len(rows) and len(columns):
        left = costs[np.ix_(rows, columns)]
        nearest = left.argmin(axis=1)
        mutual = np.flatnonzero(left.argmin(axis=0)[nearest] == np.arange(len(rows)))
        yield from zip(left[mutual, nearest[mutual]], rows[mutual], columns[nearest[mutual]], strict=True)
        rows, columns = np.delete(rows, mutual), np.delete(columns, nearest[mutual])


def _parts(
    samples: Sequence[Sequence[np.ndarray]], tolerance: Tolerance, may_count: bool
) -> list[tuple[str, float, float]]:
    """Each part's name, error and limit. A sample is a reference and its run, then the pair that sets the limit."""
    samples = [sample for sample in samples if sample[0].size]
    if not samples:
        return []
    if samples[0][0].dtype.kind != "f" and not (may_count and all(sample[0].size == 1 for sample in samples)):
        return [_unequal(samples, tolerance)]
    axis = _field_axis([array for sample in samples for array in sample[::2]], [sample[0] for sample in samples])
    truth, run, *usual = (_fields([sample[side] for sample in samples], axis) for side in range(4))
    known = np.abs(truth) < _HUGE
    values = np.where(known, truth, 0)
    low, high = values.min(axis=1), values.max(axis=1)
    is_probability = (low >= 0) & (high <= 1)
    few = truth.shape[1] < _FEW_VALUES
    if few and not is_probability.all() and np.median(np.maximum(-low, high)[~is_probability]) < _PIXELS:
        is_probability[:] = False
    negligible = np.float32(tolerance.negligible) * is_probability[:, None]
    errors = _errors(truth, run, negligible, tolerance.each_value)
    families = [np.flatnonzero(members) for members in (is_probability, ~is_probability) if members.any()]

    def name(field: int) -> str:
        return "" if axis is None else f"[..., {field}]" if axis == -1 else f"[{':, ' * axis}{field}]"

    if tolerance.each_value:
        sizes = np.maximum(high - low, np.maximum(-low, high))
        whole = max(high.max() - low.min() if values.size > 4 else sizes.max(), sizes.max() / 64) or 1
        # A small field still carries the rounding of the large sums that it comes from.
        scales = np.clip(_SMALL_FIELD * _floored(sizes, families, few), _SMALL_FIELD * FLOAT.share * whole, whole)
        shares = errors / scales[:, None]
        if strays := int(tolerance.stray_values * shares.size):
            shares.flat[np.argpartition(shares, -strays, axis=None)[-strays:]] = 0
        worst = int(shares.max(axis=1).argmax())
        return [(name(worst), float(shares[worst].max()), tolerance.share)]

    means, rounding = errors.mean(axis=1), _errors(usual[0], usual[1], negligible, False)
    rounding = tolerance.rounding * rounding.sum(axis=1) / max(rounding.shape[1], 1)
    spreads = np.abs(values - values.mean(axis=1, keepdims=True)).mean(axis=1)
    spreads = np.maximum(spreads, np.abs(values).mean(axis=1) / (1 if few else 4))
    parts = []
    for members in families:
        scale = spreads[members].mean() or spreads.max() or 1
        label = "" if len(families) == 1 else ", in its probabilities," if is_probability[members[0]] else ""
        allowed = rounding[members].mean() * _by_chance(errors[members].size)
        parts.append((label, means[members].mean() / scale, tolerance.share + allowed / scale))
    if not few and len(means) > 1:
        scales = _floored(spreads, families, few)
        scales[scales == 0] = spreads.max() or 1
        limits = _ONE_FIELD * (tolerance.share + _floored(rounding, families, few) / scales)
        if len(samples) >= _ENOUGH_SAMPLES:
            counts = [sample[0].size // len(errors) for sample in samples]
            means = np.maximum(_without_worst_sample(errors, counts), means / 2)
        worst = int((means / scales / limits).argmax())
        parts.append((name(worst), means[worst] / scales[worst], limits[worst]))
    return [(label, float(error), float(limit)) for label, error, limit in parts]


def _without_worst_sample(errors: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """Each field's mean error. One object near a threshold can make most of a rare class's, while a fault recurs."""
    sums = np.stack([part.sum(axis=1, dtype=np.float64) for part in np.split(errors, np.cumsum(counts)[:-1], axis=1)])
    kept = np.argsort(sums, axis=0)[:-1]
    return np.take_along_axis(sums, kept, axis=0).sum(axis=0) / np.take(counts, kept).sum(axis=0)


def _by_chance(count: int) -> float:
    """How many times one mean of this many errors may be another: four standard deviations of their ratio."""
    return 1 + 4 / math.sqrt(count)


def _unequal(samples: Sequence[Sequence[np.ndarray]], tolerance: Tolerance) -> tuple[str, float, float]:
    """Class numbers and indices: each wrong one is a whole error, however near it lies."""
    truth, run, *usual = (np.concatenate([sample[side].ravel() for sample in samples]) for side in range(4))
    error = float((truth != run).mean())
    if tolerance.each_value:
        return "", error, tolerance.stray_values
    rounding = np.count_nonzero(usual[0] != usual[1]) / max(usual[0].size, 1)
    return "", error, tolerance.share / 2 + tolerance.rounding * rounding + min(0.5, 2 / math.sqrt(truth.size))


def _field_axis(arrays: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> int | None:
    """The first axis after the batch, or the last (-1). None for a map of one channel, or if neither is fixed."""
    shape = arrays[0].shape
    first = next((axis for axis, size in enumerate(shape[:-1]) if size > 1 and axis), -1)

    def variety(axis: int) -> float:
        sizes = np.abs(np.nan_to_num(_fields(references, axis), posinf=0, neginf=0)).mean(axis=1, dtype=np.float64)
        return float(np.log(sizes + sizes.max() * 1e-6 + 1e-30).std())

    axes = [
        axis
        for axis in dict.fromkeys((-1, first) if shape else ())
        if all(array.ndim == len(shape) and array.shape[axis] == shape[axis] for array in arrays)
    ]
    # The rows and columns of a map are places, and not fields.
    if len(shape) == 4 and len(axes) == 2:
        if shape[3] == 1 or (shape[1] == 1 and shape[2] < 2 * shape[3]):
            return None
        if (shape[1] == shape[2]) != (shape[2] == shape[3]):
            return -1 if shape[1] == shape[2] else first
    # Fields are usually fewer than places, so the longer axis must show clearly more variety.
    axes = [axis for axis in axes if shape[axis] <= _MOST_FIELDS] or axes
    return max(axes, key=lambda axis: variety(axis) - (shape[axis] > min(shape[first], shape[-1])) / 2, default=None)


def _fields(arrays: Sequence[np.ndarray], axis: int | None) -> np.ndarray:
    """A row for each field, with its values from every sample."""
    with np.errstate(over="ignore"):
        if axis is None:
            return np.concatenate([array.ravel() for array in arrays]).astype(np.float32)[None]
        count = arrays[0].shape[axis]
        return np.hstack([np.moveaxis(array, axis, 0).reshape(count, -1) for array in arrays]).astype(np.float32)


def _errors(truth: np.ndarray, run: np.ndarray, negligible: np.ndarray, strict: bool) -> np.ndarray:
    """Where the reference is not finite, a `strict` run must be the same, and any other may be anything."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.maximum(np.abs(run - truth) - negligible, 0)
        unknown = ~(np.abs(truth) < _HUGE)
        same = np.isclose(run[unknown], truth[unknown], rtol=FLOAT.share, equal_nan=True)
    errors[unknown] = np.where(same | (not strict), 0, np.inf)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


def _floored(sizes: np.ndarray, families: Sequence[np.ndarray], few: bool) -> np.ndarray:
    """One of many channels or classes may be all but dead, so it counts as at least half the usual one."""
    sizes = sizes.copy()
    for members in families:
        if few:
            sizes[members] = sizes[members].max()
        elif len(members) > _FEW_FIELDS:
            sizes[members] = np.maximum(sizes[members], np.median(sizes[members]) / 2)
    return sizes
