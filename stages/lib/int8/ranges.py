"""The range to quantize a tensor over, chosen from its histogram."""

from collections.abc import Callable

import numpy as np

from stages.lib.graph.statistics import TensorStatistics, round_outward

Range = tuple[float, float]
Response = Callable[[np.ndarray], np.ndarray]

PERCENTILE = 99.999
ENTROPY_BINS = 2048
# Candidates for each end of a range, as shares of the extreme: 16 to an octave near it, then 4.
SHARES = np.round(2.0 ** -np.concatenate([np.arange(48) / 16, 3 + np.arange(21) / 4]), 6)


def choose_range(method: str, tensor: TensorStatistics) -> Range:
    low, high = round_outward(tensor.low, tensor.high)
    if method == "minmax" or low == high:
        return low, high
    if method == "mse":
        return least_error_range(tensor)
    limit = percentile_limit(tensor) if method == "percentile" else entropy_limit(tensor)
    if limit <= 0:
        return low, high
    return round_outward(max(tensor.low, -limit), min(tensor.high, limit))


def percentile_limit(tensor: TensorStatistics) -> float:
    """Of the magnitudes, as in ONNX Runtime. It is the far edge of the bin that holds the percentile."""
    far = np.abs(tensor.edges()).max(axis=0)
    order = np.argsort(far, kind="stable")
    seen = np.cumsum(tensor.counts[order])
    return float(far[order][np.searchsorted(seen, seen[-1] * PERCENTILE / 100)])


def entropy_limit(tensor: TensorStatistics) -> float:
    """The magnitude at which clipping and rounding change the distribution least, by Kullback-Leibler divergence."""
    low, high = round_outward(tensor.low, tensor.high)
    top = max(-low, high)
    counts = _even_bins(tensor, top)
    # Every range holds zero exactly, and the spike that Relu leaves there would swamp the rest.
    counts[0] = counts[1]
    levels = 128 if low < 0 < high else 256
    sizes = np.arange(ENTROPY_BINS, levels - 1, -16)
    divergences = [_divergence(counts, int(size), levels) for size in sizes]
    return float(top * sizes[np.argmin(np.round(divergences, 5))] / ENTROPY_BINS)


def _even_bins(tensor: TensorStatistics, top: float) -> np.ndarray:
    """The magnitudes in bins of one width, taking each of the histogram's own bins as evenly filled."""
    magnitudes = np.abs(np.clip(tensor.edges(), tensor.low, tensor.high)).astype(np.float64)
    near, far = magnitudes.min(axis=0), magnitudes.max(axis=0)
    edges = np.linspace(0, top, ENTROPY_BINS + 1)
    below = np.zeros(len(edges))
    for side in (tensor.values < 0, tensor.values >= 0):
        order = np.flatnonzero(side)[np.argsort(far[side], kind="stable")]
        if order.size:
            seen = np.cumsum(tensor.counts[order])
            knots = np.column_stack([near[order], far[order]]).ravel()
            below += np.interp(edges, knots, np.column_stack([seen - tensor.counts[order], seen]).ravel())
    below[0], below[-1] = 0, tensor.counts.sum()
    return np.maximum(np.diff(below), 0)


def _divergence(counts: np.ndarray, size: int, levels: int) -> float:
    clipped = counts[:size].copy()
    clipped[-1] += counts[size:].sum()
    filled = clipped > 0
    level = np.arange(size) * levels // size
    merged = np.bincount(level, counts[:size]) / np.maximum(np.bincount(level, filled), 1)
    if not merged.any():
        return np.inf
    actual = clipped[filled] / clipped.sum()
    rounded = np.maximum(merged[level][filled] / counts.sum(), 1e-12)
    return float(np.sum(actual * np.log(actual / rounded)))


def least_error_range(tensor: TensorStatistics, response: Response | None = None, clip_weight: float = 1.0) -> Range:
    """The range with the least squared error, measured after `response` if there is one.

    `response` maps values to the rows of what is computed from them. Inside the range the error is that of even
    rounding; outside it is the distance to the end, counted `clip_weight` times.
    """
    low, high = round_outward(min(tensor.low, 0.0), max(tensor.high, 0.0))
    if low == high:
        return low, high
    respond = response or (lambda values: values[None])
    values = np.clip(tensor.values, tensor.low, tensor.high).astype(np.float64)
    counts, results = tensor.counts.astype(np.float64), respond(values)
    nudge = (high - low) / 1024
    slopes = (respond(values + nudge) - respond(values - nudge)) / (2 * nudge)
    exposed = counts * (slopes**2).sum(axis=0) * (np.abs(values) > nudge / 64)

    def clipping(ends: np.ndarray, beyond: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances = ((results[:, None] - respond(ends)[:, :, None]) ** 2).sum(axis=0)
        return (distances * beyond * counts).sum(axis=1), (beyond * exposed).sum(axis=1)

    lows, highs = low * SHARES, high * SHARES
    under, spared_under = clipping(lows, values < lows[:, None])
    over, spared_over = clipping(highs, values > highs[:, None])
    steps = (highs - lows[:, None]) / 255
    rounding = steps**2 / 12 * (exposed.sum() - spared_under[:, None] - spared_over)
    errors = rounding + clip_weight * (under[:, None] + over)
    row, column = np.unravel_index(np.argmin(errors), errors.shape)
    return round_outward(float(lows[row]), float(highs[column]))
