"""The default recipe finds and mends faults that were planted in generated networks."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

from stages.lib.graph import runtime
from stages.lib.graph.builder import Editor
from stages.lib.graph.runtime import Session
from stages.lib.int8 import mixed_precision
from stages.lib.int8.calibration import Calibration, measure_channels
from stages.lib.int8.draft import Floats
from stages.lib.int8.equalization import scale
from stages.lib.int8.factors import best_factors, guessed_noise, watched
from stages.lib.int8.quantize import drafted, quantize
from stages.lib.int8.recipe import Recipe
from stages.lib.int8.spans import find_spans
from stages.lib.int8.tradeoff import SINK, SOURCE, Network
from stages.targets.litert.backend import INTEGER_ONLY
from stages.targets.quantize.backend import ONNX_RUNTIME
from tests.quantize.building import Noise, calibrated, quantized, sqnr_db
from tests.quantize.networks import FAMILIES, Net
from tests.support.models import prepared

WIDTH = 16
ADVICE = {"keep_float": [], "method": "minmax", "weights": "uint8"}


def planted(fault, last=False):
    """Healthy layers before the fault and, unless it comes last, after it."""
    net = Net([1, WIDTH, 12, 12])
    x = fault(net, net.Relu(net.conv(net.Relu(net.conv("x", WIDTH, WIDTH, 3)), WIDTH, WIDTH, 3)))
    return net.model(x if last else net.conv(net.Relu(net.conv(x, WIDTH, WIDTH, 3)), WIDTH, WIDTH))


def narrow_channels(activation, gain=0.02):
    """Half of the channels are narrow, and a depthwise Conv amplifies them."""

    def fault(net, x):
        gains = np.where(np.arange(WIDTH) % 2, 1, gain).reshape(-1, 1, 1, 1) * 12
        x = activation(net, net.Conv(x, net.normal(WIDTH, WIDTH, 1, 1, scale=0.3) * gains))
        return net.Conv(x, net.normal(WIDTH, 1, 3, 3, scale=0.4) / gains, group=WIDTH, pads=[1] * 4)

    return fault


def outliers(net, x):
    """A few places hold huge values, which the layer after them takes away again."""
    spikes = np.zeros((1, 1, 12, 12))
    spikes[..., ::4, ::4] = 400
    weights = net.normal(WIDTH, WIDTH, 1, 1, scale=0.3)
    return net.Conv(net.Add(x, spikes), weights - weights.mean(axis=1, keepdims=True))


def sensitive_last_layer(net, x):
    """Each output lies far from zero, and varies little."""
    return net.Conv(x, net.normal(WIDTH, WIDTH, 3, 3, scale=0.1), np.linspace(-150, 150, WIDTH))


def floats(result):
    return [row["node"] for row in result.explanation["layers"] if row["precision"] == "float"]


def centred_sqnr_db(source, model):
    """On unseen samples, against each channel's own variation."""
    sessions = Session(source), Session(model)
    exact, rounded = (np.concatenate([*(s.run(f).popitem()[1] for f in Noise(source, 4, 1))]) for s in sessions)
    return 10 * np.log10(exact.var(axis=(0, 2, 3)).mean() / np.square(exact - rounded).mean())


def for_backend(proto, backend, count=8):
    source = prepared(proto).model
    return source, quantize(source, Recipe(), calibrated(source, count), backend)


@pytest.mark.parametrize(
    ("model", "culprits"),
    [
        (planted(narrow_channels(Net.silu)), {"Conv_4", "Conv_7"}),
        (planted(narrow_channels(lambda net, x: net.Elu(x), 0.01)), {"Conv_4", "Conv_6"}),
        (planted(outliers), {"Conv_5"}),
        (planted(sensitive_last_layer, last=True), {"Conv_4"}),
    ],
    ids=["narrow after SiLU", "narrow after Elu", "outliers", "last layer"],
)
def test_a_planted_fault_is_found_and_mended_where_it_is(model, culprits, capsys):
    ours, advice = quantized(model), quantized(model, **ADVICE)
    assert centred_sqnr_db(advice.source, advice.model) < 14 < 22 < centred_sqnr_db(ours.source, ours.model)
    worst = max(ours.explanation["repairs"], key=lambda row: row["share"])
    large = [row for row in ours.explanation["repairs"] if row["share"] > 0.2]
    assert sum(row["share"] for row in large) > 0.8
    assert {node for row in large for node in row["nodes"]} == culprits >= set(floats(ours))
    assert f"repair: rounding at and around {worst['tensor']!r} caused" in capsys.readouterr().err
    assert ours.explanation["check"]["unrepaired_sqnr_db"] < ours.explanation["check"]["sqnr_db"] - 8


@pytest.mark.parametrize("activation", [Net.silu, lambda net, x: net.HardSwish(x)])
def test_where_no_layer_may_stay_float_channels_are_rescaled_across_the_gate(activation, monkeypatch):
    model = planted(narrow_channels(activation))
    source, result = for_backend(model, INTEGER_ONLY, 48)
    assert not floats(result) and {row["action"] for row in result.explanation["repairs"]} == {"rescaled"}
    assert sqnr_db(source, result.float_model, Noise(source, 2)) > 90
    monkeypatch.setattr(mixed_precision, "offers", lambda *_: [])
    unrepaired = for_backend(model, INTEGER_ONLY, 48)[1]
    assert centred_sqnr_db(source, result.simulation) > centred_sqnr_db(source, unrepaired.simulation) + 8


def test_a_stem_that_was_repaired_and_then_kept_in_float_is_saved_as_it_was_simulated():
    net, gains = Net([1, 3, 24, 24]), np.where(np.arange(WIDTH) % 2, 12, 0.24).reshape(-1, 1, 1, 1)
    x = net.silu(net.Conv("x", net.normal(WIDTH, 3, 3, 3, scale=0.3) * gains, strides=[2, 2], pads=[1] * 4))
    x = net.Conv(x, net.normal(WIDTH, 1, 3, 3, scale=0.4) / gains, group=WIDTH, pads=[1] * 4)
    source = prepared(net.model(net.conv(net.Relu(net.conv(x, WIDTH, WIDTH, 3)), WIDTH, WIDTH))).model
    calibration = calibrated(source)
    draft = drafted(source, Recipe(), calibration, ONNX_RUNTIME)
    editor = Editor(draft.model)
    (span,) = (span for span in find_spans(editor) if span.gates)
    channels = measure_channels(draft.model, watched([span]), calibration)
    scale(editor, span, best_factors(span, guessed_noise(span, channels), channels), channels)
    draft.refresh()
    kept = Floats(frozenset(value.producer().name for value in span.starts))
    assert sqnr_db(draft.simulation(kept), draft.finished(kept), calibration.samples) > 30
    assert not ONNX_RUNTIME.stores_8_bits(span.starts[0].producer())


def test_a_range_that_clips_what_matters_is_widened():
    """Of a long tail, only the largest value gets past the pool."""
    net = Net([1, WIDTH, 96, 96])
    x = net.Relu(net.conv("x", WIDTH, WIDTH, 3))
    x = net.Conv(net.Pow(x, 2.0), np.abs(net.normal(WIDTH, WIDTH, 1, 1)) ** 4)
    x = net.conv(net.ReduceMax(net.Conv(x, np.eye(WIDTH).reshape(WIDTH, WIDTH, 1, 1)), axes=[1, 2, 3]), 1, WIDTH)
    result = for_backend(net.model(x), INTEGER_ONLY)[1]
    assert "widened" in {row["action"] for row in result.explanation["repairs"]}
    assert result.explanation["check"]["sqnr_db"] > result.explanation["check"]["unrepaired_sqnr_db"] + 3


def test_a_healthy_network_is_left_alone(capsys):
    result = quantized(planted(lambda net, x: x))
    assert not result.explanation["repairs"] and not floats(result)
    assert "nothing to repair" in capsys.readouterr().err


def test_no_weight_is_rounded_on_a_sample_that_checks(monkeypatch):
    used, each = {}, Calibration.each

    def noting(self, function, count, label, workers):
        used[label] = set(range(count))
        used["check"] = set(self.held_back(prepared(model).model))
        return each(self, function, count, label, workers)

    monkeypatch.setattr(Calibration, "each", noting)
    model = planted(lambda net, x: x)
    assert quantized(model).explanation["check"]["samples"] == 2
    assert (used["sampling the layers' inputs"], used["check"]) == ({0, 1, 2, 3, 4, 5}, {6, 7})


def test_a_region_that_is_slower_in_integers_stays_float():
    """A lone depthwise Conv between two float nodes gains less than its conversions cost."""
    net = Net([1, 64, 32, 32])
    x = net.Tanh(net.conv(net.Tanh(net.conv("x", 64, 64, 3)), 64, 64, 3, group=64))
    result = quantized(net.model(net.conv(x, 64, 64, 3)))
    reasons = {row["node"]: row["reason"] for row in result.explanation["layers"] if row["reason"]}
    assert reasons == {"Conv_2": "it and its neighbours run quicker in float"}
    assert not result.explanation["repairs"]


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_cheapest_of_all(seed):
    random, inner = np.random.default_rng(seed), range(7)
    edges = {pair: int(random.integers(-6, 9)) for pair in itertools.permutations([SOURCE, SINK, *inner], 2)}
    network = Network()
    for pair, capacity in edges.items():
        network.connect(*pair, capacity)

    def cost(side):
        return sum(max(capacity, 0) for (tail, head), capacity in edges.items() if tail not in side and head in side)

    sides = ({SINK, *some} for count in range(8) for some in itertools.combinations(inner, count))
    assert cost(found := network.sink_side()) == min(map(cost, sides))
    assert SINK in found and SOURCE not in found


@pytest.mark.parametrize("seed", range(3))
def test_a_repair_does_not_hang_on_the_last_bit(seed):
    """Every weight moves by one bit, as every result would under another float kernel."""
    model, random = planted(narrow_channels(Net.silu)), np.random.default_rng(seed)

    def decisions(result):
        return floats(result), [(row["action"], row["nodes"]) for row in result.explanation["repairs"]]

    before = decisions(quantized(model))
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor)
        tensor.raw_data = np.nextafter(array, random.choice([-np.inf, np.inf], array.shape).astype("f4")).tobytes()
    assert decisions(quantized(model)) == before


def test_the_ranking_is_the_same_when_memory_allows_only_a_node_at_a_time(monkeypatch):
    whole = quantized(FAMILIES["transformer"](16, 2)).explanation["tensors"]
    monkeypatch.setattr(runtime, "SEGMENT_BYTES", 1)
    assert quantized(FAMILIES["transformer"](16, 2)).explanation["tensors"] == whole


def test_a_sequence_between_layers_is_no_obstacle():
    def through_a_sequence(net, x):
        return net.ConcatFromSequence(net.SplitToSequence(x, axis=1), axis=1)

    result = quantized(planted(through_a_sequence))
    assert sqnr_db(result.source, result.model, result.samples) > 25


def test_the_peaks_that_the_last_layer_reads_are_not_clipped():
    """A few places in a heavy tail hold what a heatmap would point at."""
    net = Net([1, WIDTH, 64, 64])
    x = net.Relu(net.conv(net.Pow(net.Relu(net.conv("x", WIDTH, WIDTH, 3)), 4.0), WIDTH, WIDTH, 3))
    result = quantized(net.model(net.conv(x, WIDTH, WIDTH)))
    draft, (relu,) = (
        result.chosen.draft,
        [node for node in result.chosen.draft.model.graph if node.op_type == "Relu"][1:],
    )
    assert draft.plan().params_of[relu.outputs[0]].bounds[1] >= 0.999 * draft.whole_range(relu.outputs[0])[1]
