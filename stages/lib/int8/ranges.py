"""The range to quantize a tensor over, chosen from its histogram.

`minmax`, `percentile`, `entropy` (Kullback-Leibler divergence, as in TensorRT) and `mse` are the usual calibration
methods. `auto` is a grid search for the least squared error too, but measures it after the activation function that
follows the tensor, and weighs clipping more than rounding.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from stages.lib.graph.calibrator import TensorStatistics, round_outward
from stages.lib.graph.nodes import attribute, constant, escapes, kind, operand, scalar, sole_reader

Range = tuple[float, float]
Response = Callable[[np.ndarray], np.ndarray]

PERCENTILE = 99.999
ENTROPY_BINS = 2048
# Candidates for each end of a range, as shares of the extreme: 16 to an octave near it, then 4.
SHARES = np.round(2.0 ** -np.concatenate([np.arange(48) / 16, 3 + np.arange(21) / 4]), 6)
# Clipping errs always in one direction, and on the strongest activations, so it costs more than its square says.
CLIP_WEIGHT = 4.0
HEAVY_TAIL, HEADROOM = 8, 1.5
_LONGEST_FUNCTION = 12

_erf = np.vectorize(math.erf, otypes=[np.float64])
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": lambda node, a, b: a + b,
    "Mul": lambda node, a, b: a * b,
    "Div": lambda node, a, b: a / b,
    "Relu": lambda node, x: np.maximum(x, 0),
    "LeakyRelu": lambda node, x: np.where(x < 0, x * attribute(node, "alpha", 0.01), x),
    "Clip": lambda node, x, low=None, high=None: np.clip(x, -np.inf if low is None else low, high),
    "Sigmoid": lambda node, x: 0.5 + 0.5 * np.tanh(x / 2),
    "HardSigmoid": lambda node, x: np.clip(x * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5), 0, 1),
    "HardSwish": lambda node, x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Tanh": lambda node, x: np.tanh(x),
    "Softplus": lambda node, x: np.logaddexp(x, 0),
    "Mish": lambda node, x: x * np.tanh(np.logaddexp(x, 0)),
    "Erf": lambda node, x: _erf(x),
    "Gelu": lambda node, x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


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


def range_of(value: ir.Value, tensor: TensorStatistics, method: str) -> Range:
    if method != "auto":
        return choose_range(method, tensor)
    if value.uses() and all(kind(reader) in ("Gemm", "MatMul") for reader in value.consumers()):
        return _unclipped_range(tensor)
    return least_error_range(tensor, response_to(value), CLIP_WEIGHT)


def _unclipped_range(tensor: TensorStatistics) -> Range:
    """A transformer steers its attention by a few huge values, so those that no sample has shown need room too."""
    low, high = choose_range("minmax", tensor)
    typical = np.sqrt(np.sum(tensor.values**2 * tensor.counts) / max(tensor.counts.sum(), 1))
    room = HEADROOM if max(-low, high) > HEAVY_TAIL * typical else 1
    return low * room, high * room


def function_after(value: ir.Value) -> list[ir.Node]:
    """The nodes, in order, that compute element by element from this tensor and scalars alone."""
    known, nodes = [value], list[ir.Node]()
    for current in known:
        for node in current.consumers():
            if node in nodes or node.graph is not value.graph or kind(node) not in FUNCTIONS:
                continue
            if len(nodes) < _LONGEST_FUNCTION and all(item in known or _is_scalar(item) for item in node.inputs):
                nodes.append(node)
                known.append(node.outputs[0])
    return nodes


def _is_scalar(value: ir.Value | None) -> bool:
    return value is None or scalar(value) is not None


def _prelu_slope(value: ir.Value) -> float | None:
    """The typical slope, if the tensor goes only into a PRelu that is written as Max(x, Conv(x))."""
    readers = {kind(node): node for node in value.consumers()}
    if len(value.uses()) != 2 or set(readers) != {"Conv", "Max"} or escapes(value):
        return None
    conv = readers["Conv"]
    slopes = constant(conv.inputs[1])
    if slopes is None or sole_reader(conv.outputs[0]) is not readers["Max"]:
        return None
    if slopes.size != attribute(conv, "group", 1) or operand(conv, 2) is not None:
        return None
    return float(np.median(np.abs(slopes)))


def response_to(value: ir.Value) -> Response:
    if (slope := _prelu_slope(value)) is not None:
        return lambda values: np.where(values < 0, slope * values, values)[None]
    nodes = function_after(value)
    results = _results(value, nodes)

    def respond(values: np.ndarray) -> np.ndarray:
        known = {value: values}
        with np.errstate(all="ignore"):
            for node in nodes:
                operands = [known[item] if item in known else scalar(item) for item in node.inputs]
                known[node.outputs[0]] = FUNCTIONS[kind(node)](node, *operands)
        return np.nan_to_num(np.stack([known[item] for item in results or [value]]), posinf=1e38, neginf=-1e38)

    return respond


def _results(value: ir.Value, nodes: list[ir.Node]) -> list[ir.Value]:
    tensors = (value, *(node.outputs[0] for node in nodes))
    return [item for item in tensors if escapes(item) or any(reader not in nodes for reader in item.consumers())]
