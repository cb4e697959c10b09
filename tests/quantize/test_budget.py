"""The yardstick, the budget that it is held to, and the costs that say what that budget buys."""

import itertools

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph import io, runtime
from stages.lib.graph.runtime import Session
from stages.lib.int8.gradients import signs
from stages.lib.int8.quantize import drafted
from stages.lib.int8.recipe import Recipe
from stages.lib.int8.yardstick import LOSS_AT_JITTER, Yardstick, contrasts, moments, moved, planes
from stages.targets.litert.backend import XNNPACK
from stages.targets.openvino.backend import OPENVINO
from stages.targets.quantize.backend import ONNX_RUNTIME
from tests.quantize.building import Noise, build_targets, calibrated, kernels, quantized, sqnr_db
from tests.quantize.networks import FAMILIES, Net
from tests.support.models import prepared

RANDOM = np.random.default_rng(0)


def yardstick(values, jitter):
    return Yardstick({"y": [moments(values)]}, {"y": [moments(contrasts(planes(jitter), 1))]}, batch=1)


def loss(measure, values, error):
    return measure.noise("y", values, values + error)[0] * measure.loss_per_noise


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(1, 6, 30, 30), (900, 6), (1, 3000)])
def test_noise_as_strong_as_the_jitter_costs_the_stated_loss_and_half_of_it_a_quarter(shape):
    values = normal(*shape)
    measure = yardstick(values, normal(*shape) / 5)
    assert loss(measure, values, normal(*shape) / 5) == pytest.approx(LOSS_AT_JITTER, rel=0.15)
    assert loss(measure, values, normal(*shape) / 10) == pytest.approx(LOSS_AT_JITTER / 4, rel=0.15)


def test_the_same_noise_counts_for_more_in_a_steady_channel_and_for_less_if_it_is_smooth():
    values, noise = normal(1, 2, 30, 30), normal(1, 1, 30, 30) / 10
    measure = yardstick(values, normal(1, 2, 30, 30) * np.float32([0.1, 0.3]).reshape(2, 1, 1))
    steady, unsteady = (loss(measure, values, noise * each.reshape(2, 1, 1)) for each in np.eye(2, dtype="f4"))
    assert steady > 6 * unsteady
    assert 0 < loss(measure, values, np.float32(0.1)) < loss(measure, values, noise) / 10


@pytest.mark.parametrize("shape", [(1, 3, 9, 9), (50, 4), (1, 20)])
def test_the_gradients_estimate_the_noise_that_the_check_measures(shape):
    values, error = normal(*shape), normal(*shape).cumsum(axis=-1) / 10
    measure = yardstick(values, normal(*shape) / 5)
    effects = [np.sum(measure.gradient("y", signs(RANDOM, shape)) * error) for _ in range(2000)]
    assert np.mean(np.square(effects)) == pytest.approx(measure.noise("y", values, values + error)[0], rel=0.1)


@pytest.mark.parametrize(("layout", "order"), [("nchw", (0, 1, 2, 3)), ("nhwc", (0, 2, 3, 1))])
def test_only_pictures_move_and_by_one_pixel(layout, order):
    picture, other = normal(1, 3, 5, 6), normal(1, 4)
    result = moved({"x": picture.transpose(order), "other": other}, {"x": layout})
    np.testing.assert_array_equal(result["x"].transpose(np.argsort(order))[..., 1:, 1:], picture[..., :-1, :-1])
    assert result["other"] is other


def deep_network():
    """Long enough for the table of costs to count."""
    net, x = Net([1, 3, 32, 32]), "x"
    for inputs, outputs in itertools.pairwise([3, *[32] * 9]):
        x = net.Relu(net.conv(x, inputs, outputs, 3))
    return net.model(net.conv(x, 32, 4))


def test_a_smaller_budget_keeps_more_in_float_and_says_what_that_costs(project, capsys):
    build_targets(project, deep_network(), loose={"loss_budget": 50}, tight={"loss_budget": 0.05})
    loose, tight = (project.read_json(f"artifacts/{name}/layers.json") for name in ("loose", "tight"))
    assert tight["budget"]["expected_loss"] <= 0.05 < loose["budget"]["expected_loss"]
    assert (
        0 < tight["integer_share"] < loose["integer_share"] - 0.2
        and tight["check"]["sqnr_db"] > loose["check"]["sqnr_db"]
    )
    assert loose["budget"]["extra_time"] < 3 < tight["budget"]["extra_time"]
    said = capsys.readouterr().err
    assert said.count("A larger `loss_budget` trades it back") == 1
    assert f"adds about {tight['budget']['extra_time']}% to the time" in said


def test_a_budget_that_no_choice_meets_leaves_one_integer_layer_and_says_the_loss(project, capsys):
    build_targets(project, deep_network(), t={"loss_budget": 0.02})
    found = project.read_json("artifacts/t/layers.json")
    assert [row["precision"] for row in found["layers"]].count("int8") == 1
    assert 0.02 < (loss := found["budget"]["expected_loss"]) <= 0.025
    assert f"the expected loss is {loss}% of the score, and `loss_budget` is 0.02%" in capsys.readouterr().err


@pytest.mark.parametrize("section", ["quantize", "litert", "openvino"])
def test_a_budget_of_nothing_is_refused(project, section):
    model = {"onnx": project.add_model("data/m.onnx", deep_network()), "images": project.add_images("data/images", 2)}
    project.write_params({"models": {"m": model}, section: {"t": {"model": "m", "loss_budget": 0}}})
    with pytest.raises(UserError, match="loss_budget"):
        project.run_stages()


@pytest.mark.parametrize("backend", [ONNX_RUNTIME, XNNPACK, OPENVINO], ids=["quantize", "litert", "openvino"])
def test_each_runtimes_table_prices_the_layers_and_finds_that_a_dense_network_gains(backend):
    source = prepared(deep_network()).model
    draft = drafted(source, Recipe(), calibrated(source, 2), backend)
    costs = backend.costs(draft.model.graph)
    assert costs.knows_kernels and 0.2 < costs.share(draft.integer_nodes()) < 0.7 and costs.share(set()) == 1


@pytest.mark.parametrize(
    ("activation", "expected"), [(Net.silu, "QuickGelu"), (lambda net, x: net.HardSwish(x), "Clip")]
)
def test_an_activation_between_integer_convs_takes_the_runtimes_quickest_form(activation, expected, tmp_path):
    net = Net([1, 16, 8, 8])
    x = net.Conv("x", net.normal(16, 16, 3, 3, scale=0.4))
    result = quantized(net.model(net.conv(net.Relu(net.conv(activation(net, x), 16, 16, 3)), 16, 16)))
    run = kernels(result.model, tmp_path)
    assert expected in run and not {"Sigmoid", "QLinearSigmoid", "QLinearAdd", "Sum"} & set(run)
    assert run.count("QLinearConv") == 2 and run.count("Transpose") <= 2
    assert {node.domain for node in result.model.graph} == {""}
    assert sqnr_db(result.source, result.model, result.samples) > 30


def test_a_gemm_that_feeds_both_the_next_and_a_skip_stays_in_integers(tmp_path):
    net = Net([4, 64])
    x = net.linear("x", 64, 64)
    run = kernels(quantized(net.model(net.Add(x, net.linear(x, 64, 64)))).model, tmp_path)
    assert run.count("QGemm") == 2 and "DequantizeLinear" not in run


def test_a_heavy_model_lends_its_weights_to_a_session_with_the_same_results(monkeypatch, tmp_path):
    source = prepared(FAMILIES["transformer"](16, 2)).model
    (feeds,) = Noise(source, 1)
    expected = Session(source, optimize=False).run(feeds)
    monkeypatch.setattr(io, "HEAVY_BYTES", 0)
    monkeypatch.setattr(runtime, "_LENT_VALUES", 100)
    io.save(source, tmp_path / "m.onnx")
    session = Session(io.load(tmp_path / "m.onnx"), optimize=False)
    assert session.inputs == ["x"] and len(session.ort.get_inputs()) > 10
    np.testing.assert_allclose(*session.run(feeds).values(), *expected.values(), atol=1e-4)
