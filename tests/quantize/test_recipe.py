"""The default recipe on generated networks, beside ONNX Runtime's advice."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from stages.lib.graph.runtime import Session
from stages.lib.int8.draft import ENDING
from stages.lib.int8.quantize import drafted
from stages.lib.int8.recipe import Recipe
from stages.targets.litert.backend import XNNPACK
from stages.targets.openvino.backend import OPENVINO
from stages.targets.quantize.backend import ONNX_RUNTIME
from stages.targets.quantize.optimizer_check import can_saturate
from tests.quantize.building import ExactSession, Noise, calibrated, kernels, quantized, sqnr_db
from tests.quantize.networks import FAMILIES, Net, tangle
from tests.support.models import prepared

# Unsigned weights, so that the peer does not lose by saturation.
ADVICE = {"keep_float": [], "method": "minmax", "weights": "uint8"}
VARIANTS = [{}, {"format": "qoperator"}, {"activations": "int8"}, {"weights": "uint8"}, {"per_channel": False}]


def reasons(result):
    return {row["node"]: row["reason"] for row in result.explanation["layers"] if row["precision"] == "float"}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_as_accurate_as_the_advice_and_reports_its_kernels_and_its_noise(family, tmp_path):
    ours, advice = quantized(FAMILIES[family](32)), quantized(FAMILIES[family](32), **ADVICE)
    unseen = Noise(ours.source, 4, seed=1)
    assert sqnr_db(ours.source, ours.model, unseen) > sqnr_db(ours.source, advice.model, unseen) - 1
    assert ours.explanation["integer_share"] > 0.95
    integer = [op for op in kernels(ours.model, tmp_path) if op in ("QLinearConv", "QGemm", "MatMulIntegerToFloat")]
    assert len(integer) == len(ours.explanation["layers"]) - len(reasons(ours))
    assert {node.domain for node in ours.model.graph} == {""}

    check, shares = ours.explanation["check"], [row["share"] for row in ours.explanation["tensors"]]
    assert check["expected_sqnr_db"] == pytest.approx(check["sqnr_db"], abs=3)
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1, abs=0.02)


# 15, 37 and 126 have a float MatMul that the runtime would quantize as it loads. 378 has a Max that looks like PRelu,
# and 680 a layer that is fed only zeros.
SEEDS = [*range(10), 15, 37, 126, 378, 680]


@pytest.mark.parametrize(
    "seed", [*SEEDS, *(pytest.param(s, marks=pytest.mark.slow) for s in range(200, 500) if s not in SEEDS)]
)
def test_any_graph_gives_a_valid_and_close_model(seed):
    result = quantized(tangle(seed), **VARIANTS[seed % len(VARIANTS)])
    onnx.checker.check_model(ir.to_proto(result.model), full_check=True)
    assert sqnr_db(result.source, result.model, result.samples) > 20


@pytest.mark.parametrize(
    "layer",
    [
        lambda net, weights: net.Conv("x", weights(16, 12, 3, 3)),
        lambda net, weights: net.Conv("x", weights(5, 12, 1, 1)),
        lambda net, weights: net.Conv("x", weights(8, 3, 3, 3), group=4),
        lambda net, weights: net.Conv("x", weights(24, 1, 3, 3), group=12),
        lambda net, weights: net.Conv("x", weights(12, 1, 3, 3), group=12),
        lambda net, weights: net.MatMul(net.Flatten("x"), weights(768, 16)),
        lambda net, weights: net.Gemm(net.Reshape("x", [-1, 3]), weights(16, 3), transB=1),
    ],
)
def test_no_input_saturates_a_kernel(layer):
    net = Net([1, 12, 8, 8])
    result = quantized(net.model(layer(net, lambda *shape: net.normal(*shape) + 0.3)))
    assert not can_saturate(result.model)
    for feeds in (result.samples[0], {"x": np.ones(net.shape, "f4")}):
        (actual,), (exact,) = (session(result.model).run(feeds).values() for session in (Session, ExactSession))
        np.testing.assert_allclose(actual, exact, rtol=1e-6, atol=1e-6)
    assert np.abs([value.const_value.numpy().max() for value in signed_weights(result.model)]).max() > 100


def signed_weights(model):
    values = model.graph.initializers.values()
    return [
        value for value in values if value.const_value.dtype == ir.DataType.INT8 and len(value.const_value.shape) > 1
    ]


@pytest.mark.parametrize("settings", [{}, {"format": "qoperator"}, {"mode": "dynamic"}])
def test_the_runtimes_quantizer_can_saturate_unless_its_range_is_reduced(settings):
    model = FAMILIES["perceptron"]()
    assert can_saturate(quantized(model, keep_float=[], **settings).model)
    assert not can_saturate(quantized(model, keep_float=[], reduce_range=True, **settings).model)


def test_a_decoder_stays_float_so_that_scores_survive_beside_boxes():
    def worst_score_error(**settings):
        result = quantized(FAMILIES["detector"](16, 4), **settings)
        (exact,), (rounded,) = (Session(m).run(result.samples[0]).values() for m in (result.source, result.model))
        return np.abs(exact - rounded)[:, 4:].max()

    assert worst_score_error() < 0.02 < 0.3 < worst_score_error(**ADVICE)


@pytest.mark.parametrize("backend", [ONNX_RUNTIME, XNNPACK, OPENVINO], ids=["onnx", "litert", "openvino"])
def test_the_end_of_a_network_stays_float_only_where_that_costs_little(backend):
    def ending(outputs, pooled=False):
        """Two heads of two Convs each, one on the map and one on a sixteenth of it."""
        net = Net([1, 64, 16, 16])
        x = net.Relu(net.conv(net.Relu(net.conv("x", 64, 64, 3)), 64, 64, 3))
        maps = [net.GlobalAveragePool(x)] if pooled else [x, net.MaxPool(x, kernel_shape=[4, 4], strides=[4, 4])]
        heads = [net.conv(net.silu(net.conv(each, 64, 64)), 64, outputs) for each in maps]
        source = prepared(net.model(*heads)).model
        draft = drafted(source, Recipe(), calibrated(source), backend)
        return {name for name, reason in draft.reasons.items() if reason == ENDING}

    assert ending(16) == {"Conv_8", "Conv_12"} | ({"Conv_9"} if backend.rounds_results else set())
    assert not ending(128) and not ending(16, pooled=True)


def test_a_tensor_with_one_huge_channel_is_repaired():
    net = Net([1, 8, 8, 8])
    gains = np.array([200.0, *[1] * 7])
    x = net.silu(net.Conv(net.silu(net.conv("x", 8, 8, 3)), net.normal(8, 8, 1, 1) * gains.reshape(8, 1, 1, 1)))
    x = net.silu(net.Conv(x, net.normal(8, 8, 1, 1) / gains.reshape(8, 1, 1)))
    model = net.model(net.conv(x, 8, 8, 3))
    for settings, least_db in (({}, 22), ({"loss_budget": 0.1}, 28)):
        result = quantized(model, **settings)
        assert result.explanation["repairs"][0]["nodes"] == ["Conv_3", "Conv_6"]
        assert sqnr_db(result.source, result.model, result.samples) > least_db


def test_a_layers_error_is_its_own():
    net = Net([1, 8, 8, 8])
    result = quantized(net.model(net.conv("x", 8, 16)))
    (row,) = result.explanation["layers"]
    assert row["sqnr_db"] == pytest.approx(sqnr_db(result.source, result.model, result.samples[:2]), abs=0.2)
    assert row["multiplications"] == 8 * 16 * 64
