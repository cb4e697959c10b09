"""The recipe's choices, carried over to OpenVINO's int8 kernels."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.graph.builder import Editor
from stages.lib.graph.calibrator import Calibrator
from stages.lib.graph.difference import Difference
from stages.lib.graph.runtime import Session
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.quantize import quantize
from stages.lib.int8.recipe import Recipe
from stages.lib.rewrite.passes import run_passes, tidy
from stages.targets.openvino.backend import OPENVINO
from stages.targets.openvino.rows import compute_on_rows
from tests.coreml.toolchains import call
from tests.quantize.building import Noise, calibrated
from tests.quantize.networks import FAMILIES, Net, tangle
from tests.support.models import prepared

pytestmark = pytest.mark.pipeline
# Every CPU then runs the kernels that can saturate. With AMX, OpenVINO would also make some inputs signed.
# OpenVINO and its oneDNN each have a cap. With only one set, a kernel can mix AVX-512 with AVX2 and crash.
NO_VNNI = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}


def tensors_of(source):
    return {side: [value.name for value in getattr(source.graph, side)] for side in ("inputs", "outputs")}


def operators_run(source, result, feeds):
    content = ir.to_proto(result.finished()).SerializeToString()
    return call("tests.openvino.inside:operators", content, tensors_of(source), feeds, toolchain="openvino")


def converted(proto, scored_on=None, **recipe):
    source = prepared(proto).model
    samples = Noise(source)
    calibration = Calibration(samples, lambda: Calibrator(source).gather(samples))
    result = quantize(source.clone(), Recipe(**recipe), calibration, OPENVINO)
    finished = result.finished()
    tensors = tensors_of(source)
    content, samples = ir.to_proto(finished).SerializeToString(), scored_on or list(samples)
    outputs, kernels = call("tests.openvino.inside:run", content, tensors, samples, toolchain="openvino", **NO_VNNI)

    def sqnr_db(model, results=outputs):
        session, differences = Session(model, optimize=False), {}
        for feeds, actual in zip(samples, results, strict=True):
            for name, expected in session.run(feeds).items():
                differences.setdefault(name, Difference()).add(expected, actual[name])
        return min(difference.sqnr_db for difference in differences.values())

    simulated = list(map(Session(result.simulation, optimize=False).run, samples))
    return SimpleNamespace(
        kernels=kernels,
        against_float=sqnr_db(source),
        against_its_qdq=sqnr_db(finished),
        of_the_recipe=sqnr_db(source, simulated),
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_is_as_accurate_as_the_recipes_own_simulation(family):
    result = converted(FAMILIES[family]())
    assert result.against_float > result.of_the_recipe - 1.5
    assert "u8" in result.kernels


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 100))])
def test_any_graph_gives_a_close_model(seed):
    assert converted(tangle(seed)).against_float > 20


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax"])
def test_uneven_channels_are_rounded_rightly_after_a_reduction_that_drops_an_axis(op):
    net = Net([1, 2, 32, 16, 16])
    uneven = np.geomspace(0.003, 1, 32).reshape(32, 1, 1)
    x = getattr(net, op)(net.Mul("x", uneven), axes=[1], keepdims=0)
    result = converted(net.model(net.classify(net.Relu(net.Conv(x, net.normal(64, 32, 3, 3) / uneven / 20)), 64)))
    assert "u8" in result.kernels
    assert result.against_its_qdq > 40


def test_a_layer_that_is_kept_float_runs_in_float():
    net = Net([1, 8, 8, 8])
    model = net.model(net.conv(net.silu(net.conv(net.silu(net.conv("x", 8, 16, 3)), 16, 16, 3)), 16, 16))
    assert converted(model).kernels == ["u8"] * 3
    assert converted(model, kept=frozenset({"Conv_3"})).kernels == ["u8", "f32", "u8"]


@pytest.mark.parametrize("channels", [3, 5, 8])
def test_no_kernel_saturates_without_vnni(channels):
    """Two large weights side by side, on inputs at the top of their range, overflow a sum in 16 bits."""
    net = Net([1, channels, 8, 8])
    weights = np.zeros((16, channels, 3, 3))
    weights[:, :2, 0, 1] = 1
    brightest = [{"x": np.ones((1, channels, 8, 8), "f4")}]
    result = converted(net.model(net.Conv("x", weights)), brightest)
    assert result.kernels == ["u8"] and result.against_its_qdq > 80


def test_a_product_of_several_rows_runs_as_an_integer_conv():
    net = Net([1, 50, 64])
    source = prepared(net.model(net.linear(net.Relu(net.linear("x", 64, 96)), 96, 33))).model
    result = quantize(source, Recipe(), calibration := calibrated(source), OPENVINO)
    run = operators_run(source, result, calibration.samples[0])
    assert run.count("Convolution") == 2 and "FullyConnected" not in run


def tokens_and_maps(seed):
    """Products between maps, tokens and heads, with the changes of layout that transformers make."""
    random = np.random.default_rng(seed)
    height, width, channels = random.choice([(4, 4, 16), (8, 8, 64), (1, 16, 32), (16, 1, 16), (4, 8, 32)]).tolist()
    net = Net([1, channels, height, width], seed)

    def through_map(x):
        x = net.Reshape(net.Transpose(x, perm=[0, 2, 1]), [1, channels, height, width])
        larger = [lambda: net.Resize(x, "", [1.0, 1, 2, 2], mode="linear"), lambda: net.Concat(x, x, axis=2), lambda: x]
        x = net.conv(net.Resize(larger[random.integers(3)](), "", "", [1, channels, height, width]), channels, channels)
        return as_tokens(x)

    def as_tokens(x):
        return net.Transpose(net.Reshape(x, [1, channels, -1]), perm=[0, 2, 1])

    def attention(x):
        heads = net.Transpose(net.Reshape(x, [1, -1, 4, channels // 4]), perm=[0, 2, 1, 3])
        mixed = net.MatMul(net.Softmax(net.MatMul(heads, net.Transpose(heads, perm=[0, 1, 3, 2]))), heads)
        return net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [1, -1, channels])

    def across_tokens(x):
        return net.Transpose(net.linear(net.Transpose(x, perm=[0, 2, 1]), *[height * width] * 2), perm=[0, 2, 1])

    x, steps = as_tokens("x"), [through_map, through_map, attention, across_tokens, net.Relu]
    for _ in range(3):
        x = steps[random.integers(len(steps))](net.linear(x, channels, channels))
    return net.model(x)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 150))])
def test_products_give_the_right_values_whatever_layouts_surround_them(seed):
    assert converted(tokens_and_maps(seed), loss_budget=50).against_its_qdq > 25


def channels_last(seed):
    """Convs, with arithmetic, norms and products between them in either layout, as ConvNeXt or a Keras export has."""
    random = np.random.default_rng(seed)
    batch, channels, height, width = random.choice([(1, 16, 8, 8), (2, 8, 4, 6), (1, 32, 1, 8), (1, 8, 8, 8)]).tolist()
    net = Net([batch, channels, height, width], seed)
    steps = [
        lambda x: net.LayerNormalization(x, np.ones(channels), net.normal(channels)),
        lambda x: net.linear(net.Relu(net.linear(x, channels, 24)), 24, channels),
        lambda x: net.Mul(x, net.Sigmoid(net.ReduceMean(x, axes=[1, 2]))),
        lambda x: net.Sub(x, net.ReduceMean(x, axes=random.choice(4, random.integers(1, 3), replace=False).tolist())),
        lambda x: net.Add(x, net.normal(*[[channels], [width, 1], [height, width, channels]][random.integers(3)])),
        lambda x: net.Clip(x, -1.0, 2.0),
    ]
    x = net.conv("x", channels, channels, 3)
    for _ in range(3):
        y = net.Transpose(net.conv(x, channels, channels, 3, group=channels), perm=[0, 2, 3, 1])
        for index in random.integers(len(steps), size=2):
            y = steps[index](y)
        y = net.Mul(net.Transpose(y, perm=[0, 3, 1, 2]), random.uniform(0.5, 1, (channels, 1, 1)))
        x = [net.Add(x, y), net.conv(y, channels, channels), net.MaxPool(y, kernel_shape=[1, 1])][random.integers(3)]
    return net.model(x)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_a_network_that_changes_its_layout_gives_the_right_values(seed):
    result = converted(channels_last(seed), loss_budget=50)
    assert result.against_its_qdq > 25 and result.against_float > result.of_the_recipe - 1.5


@pytest.mark.parametrize("make", [channels_last, tokens_and_maps])
def test_computing_on_rows_changes_no_result(make):
    for seed in range(40):
        source = prepared(make(seed)).model
        (feeds,), rewritten = Noise(source, 1), run_passes(Editor(source.clone()), [compute_on_rows, tidy]).model
        expected, actual = (Session(model, optimize=False).run(feeds) for model in (source, rewritten))
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, rtol=1e-4, atol=1e-4, strict=True)


def test_a_block_of_convnext_copies_no_map_to_change_its_layout():
    net = Net([1, 32, 16, 16])
    x = net.conv("x", 32, 32, 3)
    y = net.Transpose(net.conv(x, 32, 32, 7, group=32), perm=[0, 2, 3, 1])
    y = net.linear(net.Relu(net.linear(net.LayerNormalization(y, np.ones(32), np.zeros(32)), 32, 128)), 128, 32)
    source = prepared(net.model(net.conv(net.Add(x, net.Transpose(y, perm=[0, 3, 1, 2])), 32, 32, 3))).model
    result = quantize(source, Recipe(loss_budget=50), calibration := calibrated(source), OPENVINO)
    assert "Transpose" not in operators_run(source, result, calibration.samples[0])


def test_a_hard_swish_and_the_scaling_of_its_channels_run_inside_the_conv():
    net, gains = Net([1, 16, 8, 8]), np.where(np.arange(16) % 2, 12, 0.24).reshape(-1, 1, 1, 1)
    x = net.HardSwish(net.Conv("x", net.normal(16, 16, 1, 1, scale=0.3) * gains))
    model = net.model(net.Conv(x, net.normal(16, 1, 3, 3, scale=0.4) / gains, group=16, pads=[1] * 4))
    source = prepared(model).model
    result = quantize(source, Recipe(), calibration := calibrated(source, 32), OPENVINO)
    assert result.explanation["integer_share"] == 1 and result.explanation["check"]["sqnr_db"] > 28
    run = operators_run(source, result, calibration.samples[0])
    assert run[run.index("Convolution") :][:2] == ["Convolution"] * 2
