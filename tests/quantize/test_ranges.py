"""Each method, from the histogram, against the same method worked out directly on the values."""

import numpy as np
import pytest

from stages.lib.graph.calibrator import TensorStatistics, bins_of
from stages.lib.int8.ranges import choose_range, range_of
from tests.quantize.networks import Net
from tests.support.models import prepared

RANDOM = np.random.default_rng(0)
COUNT = 300_000
DATA = {
    "heavy tails": RANDOM.standard_t(5, COUNT).astype("f4"),
    "after relu": np.maximum(RANDOM.laplace(size=COUNT), 0).astype("f4"),
    "one outlier": np.append(RANDOM.normal(1, 2, COUNT), 60).astype("f4"),
}
each_data = pytest.mark.parametrize("values", DATA.values(), ids=DATA)


def statistics(values):
    bins, counts = np.unique(bins_of(values), return_counts=True)
    return TensorStatistics.of(float(values.min()), float(values.max()), bins, counts, None)


def rounded(values, low, high):
    scale = (high - low) / 255
    zero = np.round(-low / scale)
    return (np.clip(np.round(values / scale) + zero, 0, 255) - zero) * scale


def squared_error(values, low, high):
    return np.mean((rounded(values, low, high) - values) ** 2)


@each_data
def test_minmax_holds_every_value(values):
    low, high = choose_range("minmax", statistics(values))
    assert (low, high) == pytest.approx((values.min(), values.max()), abs=float(np.abs(values).max()) / 500)


@each_data
def test_percentile_is_numpys(values):
    limit = np.percentile(np.abs(values), 99.999, method="inverted_cdf")
    expected = max(values.min(), -limit), min(values.max(), limit)
    assert choose_range("percentile", statistics(values)) == pytest.approx(expected, rel=0.011)


@each_data
def test_mse_is_as_good_as_a_search_on_the_values(values):
    shares = np.linspace(0.3, 1, 8, dtype="f4")
    lows = np.unique(values.min() * shares)
    best = min(squared_error(values, low, high) for low in lows for high in values.max() * shares)
    assert squared_error(values, *choose_range("mse", statistics(values))) <= 1.02 * best


def divergence(counts, size, levels):
    """TensorRT's: the clipped distribution against its copy in `levels` steps, spread over the bins that are used."""
    clipped = np.append(counts[: size - 1], counts[size - 1 :].sum())
    starts = -(-np.arange(levels) * size // levels)
    means = np.add.reduceat(counts[:size], starts) / np.maximum(np.add.reduceat(1 * (clipped > 0), starts), 1)
    merged = np.repeat(means, np.diff([*starts, size]))[clipped > 0]
    p, q = clipped[clipped > 0] / counts.sum(), np.maximum(merged / counts.sum(), 1e-12)
    return np.sum(p * np.log(p / q))


@each_data
def test_entropy_has_the_least_divergence_on_the_values(values):
    top, levels = np.abs(values).max(), 128 if values.min() < 0 else 256
    counts, _ = np.histogram(np.abs(values), 2048, (0, top))
    counts[0] = counts[1]
    least = min(divergence(counts, size, levels) for size in range(2048, levels - 1, -16))
    limit = np.abs(choose_range("entropy", statistics(values))).max()
    assert divergence(counts, round(limit / top * 2048), levels) <= 1.2 * least


@pytest.mark.parametrize("method", ["percentile", "entropy", "mse"])
def test_an_outlier_is_clipped(method):
    assert choose_range(method, statistics(DATA["one outlier"]))[1] < 45


def test_auto_spends_no_levels_on_what_the_activation_flattens():
    net = Net([1, 1, 4, 4])
    graph = prepared(net.model(net.silu(net.conv("x", 1, 1)))).model.graph
    values = RANDOM.normal(-5, 8, COUNT).astype("f4")

    def error(method):
        low, high = range_of(graph[0].outputs[0], statistics(values), method)
        exact, coarse = (x / (1 + np.exp(-x)) for x in (values, rounded(values, low, high)))
        return np.mean((exact - coarse) ** 2)

    assert error("auto") < error("mse") / 2


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy", "mse"])
@pytest.mark.parametrize("value", [0.0, 3.0, -2.0])
def test_a_constant_tensor_keeps_its_value(method, value):
    low, high = choose_range(method, statistics(np.full(100, value, "f4")))
    assert low <= value <= high
