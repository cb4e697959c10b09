"""Each pass keeps the float outputs, and leaves alone what only looks like its pattern."""

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.graph import layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import constant, source
from stages.lib.graph.runtime import Session
from stages.lib.int8.calibration import Calibration, measure_channels
from stages.lib.int8.equalization import equalize, scale, smooth
from stages.lib.int8.factors import watched
from stages.lib.int8.recipe import Drafting, Finishing, Recipe
from stages.lib.int8.spans import find_spans
from stages.lib.rewrite.convolutions import split_channel_multipliers, split_wide_depthwise, transposed_convs_to_convs
from stages.lib.rewrite.fold import (
    FOLDS,
    drop_expands,
    drop_identities,
    drop_nan_guards,
    flush_tiny_weights,
    fold_into_layers,
    fold_padding,
    merge_reshapes,
    plain_gemms,
)
from stages.lib.rewrite.integer_forms import (
    batch_norms_to_convs,
    expose_hard_sigmoids,
    flip_steep_prelus,
    fold_affine_after_relu,
    matmuls_to_gemms,
    means_to_pools,
    pointwise_conv_to_gemm,
    pools_to_convs,
    prelus_to_max,
    split_hard_swishes,
)
from stages.lib.rewrite.passes import each_node, run_passes
from stages.lib.rewrite.shuffles import fold_shuffles_into_convs
from stages.targets.quantize.backend import ONNX_RUNTIME
from stages.targets.quantize.finishing import (
    add_leaks,
    give_scalars_full_rank,
    lengthen_constants,
    lengthen_gates,
    pool_before_rounding,
    spell_out_softmaxes,
    unfold_stems,
)
from stages.targets.quantize.layout import (
    fold_stems,
    pad_channels,
    resize_to_gathers,
    shuffles_to_gathers,
    unpad_channels,
)
from stages.targets.quantize.transposes import interpolate_channels_last, join_transposes
from tests.quantize.building import Noise, kernels, quantized, sqnr_db, without_pass
from tests.quantize.networks import Net, tangle
from tests.support.models import prepared

SHAPE = [2, 4, 6, 8]
UNEVEN = np.array([1, 0.3, 0.02, 0.1]).reshape(4, 1, 1, 1)


def rewritten(rewrite, make, shape=SHAPE, frozen=()):
    """The graph after the pass, once every tensor that kept its name is shown to have kept its values."""
    net = Net(shape)
    outputs = make(net)
    before = prepared(net.model(*([outputs] if isinstance(outputs, str) else outputs))).model
    editor = Editor(before.clone(), frozen)
    rewrite(editor)
    editor.tidy()
    assert [value.name for value in editor.graph.outputs] == [value.name for value in before.graph.outputs]
    old, new = ({value.name for node in model.graph for value in node.outputs} for model in (before, editor.model))
    (feeds,) = Noise(before, 1, seed=5)
    expected, actual = (Session(m, optimize=False, fetch=sorted(old & new)).run(feeds) for m in (before, editor.model))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name, strict=True)
    return editor.graph


def ops(graph):
    return " ".join(node.op_type for node in graph)


def conv(net, x="x", size=3):
    return net.conv(x, 4, 4, size)


def shuffled(net, order):
    return net.Reshape(net.Transpose(net.Reshape("x", [2, 2, 2, 6, 8]), perm=order), SHAPE)


def pool(net, **settings):
    return net.AveragePool("x", kernel_shape=[3, 3], pads=[1] * 4, **settings)


def spelt_gate(net):
    return net.Clip(net.Add("x", 3.0), 0.0, 6.0)


def focus(net):
    corners = (0, 0), (1, 0), (0, 1), (1, 1)
    rows = {top: net.Slice("x", [top], [99], [2], [2]) for top in (0, 1)}
    return net.Concat(*(net.Slice(rows[top], [left], [99], [3], [2]) for top, left in corners), axis=1)


def flipped(net, axis):
    return net.Concat(*net.Split("x", axis=axis, results=2)[::-1], axis=axis)


CASES = {
    fold_shuffles_into_convs: [
        (lambda n: n.conv(focus(n), 16, 5, 3), "Conv"),
        (lambda n: n.conv(focus(n), 16, 5, 2, pads=None, auto_pad="SAME_LOWER", kernel_shape=[2, 2]), "Conv"),
        (lambda n: n.conv(n.SpaceToDepth(n.Relu("x"), blocksize=2), 16, 5), "Relu Conv"),
        (lambda n: n.conv(flipped(n, 1), 4, 5, 3, 2), "Conv"),
        (lambda n: conv(n, shuffled(n, [0, 2, 1, 3, 4])), "Conv"),
        (lambda n: conv(n, flipped(n, 0)), "Split Concat Conv"),
        (lambda n: conv(n, flipped(n, 3)), "Split Concat Conv"),
        (lambda n: conv(n, n.Gather("x", [0, 1, 1, 3], axis=1)), "Gather Conv"),
        (lambda n: n.conv(n.Reshape("x", [2, 16, 3, 4]), 16, 5), "Reshape Conv"),
        (lambda n: n.conv(flipped(n, 1), 4, 4, 3, group=2), "Split Concat Conv"),
        (lambda n: n.conv(n.SpaceToDepth("x", blocksize=2), 16, 5, 1, 2), "SpaceToDepth Conv"),
        (lambda n: [conv(n, x := flipped(n, 1)), x], "Split Concat Conv"),
    ],
    drop_identities: [
        (lambda n: n.Identity(n.Relu(n.Dropout(n.Tanh("x")))), "Tanh Relu"),
        (lambda n: n.Identity("x"), "Identity"),
    ],
    fold_padding: [
        (lambda n: conv(n, n.Pad("x", [0, 0, 1, 2, 0, 0, 0, 1])), "Conv"),
        (lambda n: conv(n, n.Pad("x", [0, 0, 1, 1] * 2, mode="reflect")), "Pad Conv"),
        (lambda n: conv(n, n.Pad("x", [0, 0, 1, 1] * 2, 1.0)), "Pad Conv"),
    ],
    fold_into_layers: [
        (lambda n: n.Div(n.Sub(n.Mul(n.normal(4, 1, 1), n.norm(conv(n), 4)), 2.0), 3.0), "Conv"),
        (lambda n: n.Mul(n.Gemm(n.Flatten("x"), n.normal(192, 5)), n.normal(5)), "Flatten Gemm"),
        (lambda n: n.Sub(2.0, conv(n)), "Conv Sub"),
        (lambda n: n.Mul(conv(n), n.normal(8)), "Conv Mul"),
        (lambda n: (y := conv(n), n.Mul(y, 2.0)), "Conv Mul"),
    ],
    fold_affine_after_relu: [
        (lambda n: n.Add(n.Mul(1.7, n.Relu(conv(n))), -0.3), "Conv Clip"),
        (lambda n: n.Mul(-1.7, n.Relu(conv(n))), "Conv Relu Mul"),
    ],
    split_hard_swishes: [(lambda n: n.HardSwish("x"), "HardSigmoid Mul")],
    expose_hard_sigmoids: [
        (lambda n: n.Div(n.Mul("x", spelt_gate(n)), 6.0), "HardSigmoid Mul"),
        (lambda n: n.Mul(spelt_gate(n), 1 / 6), "HardSigmoid"),
        (lambda n: n.Div(n.Mul(gate := spelt_gate(n), gate), 6.0), "Add Clip Mul Div"),
        (lambda n: n.Div(spelt_gate(n), 5.0), "Add Clip Div"),
    ],
    prelus_to_max: [
        (lambda n: n.PRelu(conv(n), np.reshape([-2, 0, 0.2, 1], (4, 1, 1))), "Conv Conv Max"),
        (lambda n: n.PRelu(conv(n), np.reshape([-2, 0, 0.2, 1.5], (4, 1, 1))), "Conv PRelu"),
    ],
    means_to_pools: [
        (lambda n: n.ReduceMean("x", axes=[-1, 2], keepdims=0), "GlobalAveragePool Flatten"),
        (lambda n: n.ReduceMean("x", axes=[1, 2]), "ReduceMean"),
    ],
    pools_to_convs: [
        (lambda n: pool(n, count_include_pad=1, strides=[2, 1]), "Conv"),
        (pool, "AveragePool"),
    ],
    batch_norms_to_convs: [(lambda n: n.norm(n.Relu("x"), 4), "Relu Conv")],
    shuffles_to_gathers: [
        (lambda n: shuffled(n, [0, 2, 1, 3, 4]), "Gather"),
        (lambda n: shuffled(n, [0, 1, 2, 4, 3]), "Reshape Transpose Reshape"),
    ],
    matmuls_to_gemms: [
        (lambda n: n.linear("x", 8, 5), "Reshape Gemm Reshape"),
        (lambda n: n.Add(n.MatMul(n.Flatten("x"), n.normal(192, 2)), n.normal(2, 1)), "Flatten Gemm Add"),
        (lambda n: n.MatMul("x", n.normal(4, 8, 5)), "MatMul"),
    ],
}


@pytest.mark.parametrize(
    ("rewrite", "make", "expected"),
    [pytest.param(rewrite, *case, id=rewrite.__name__) for rewrite, cases in CASES.items() for case in cases],
)
def test_a_pass_rewrites_its_pattern_and_nothing_else(rewrite, make, expected):
    assert ops(rewritten(rewrite, make)) == expected


def test_a_node_that_the_user_keeps_is_not_folded():
    graph = rewritten(lambda editor: run_passes(editor, FOLDS), lambda n: n.Mul(conv(n), 2.0), frozen={"Mul_1"})
    assert ops(graph) == "Conv Mul"


def test_a_gemm_with_options_becomes_a_plain_one():
    graph = rewritten(plain_gemms, lambda n: n.Gemm("x", n.normal(4, 5), [[2.0]], alpha=0.5, beta=3.0), [2, 4])
    assert layers.has_weights(graph[0])


def test_steep_prelus_are_flipped_so_that_max_can_take_them():
    def both(editor):
        flip_steep_prelus(editor)
        prelus_to_max(editor)

    graph = rewritten(both, lambda n: conv(n, n.PRelu(conv(n), np.reshape([-2, 3, 0.2, 1.5], (4, 1, 1)))))
    assert ops(graph) == "Conv Conv Max Conv"


@pytest.mark.parametrize(
    ("size", "window"),
    [
        (3, {}),
        (7, {}),
        (6, {"pads": [2] * 4}),
        (3, {"pads": [0, 0, 1, 1]}),
        (2, {"pads": [0] * 4}),
        (3, {"pads": None, "auto_pad": "SAME_LOWER"}),
    ],
)
def test_a_stem_takes_blocks_of_pixels(size, window):
    graph = rewritten(fold_stems, lambda n: n.conv("x", 3, 16, size, 2, **window), [2, 3, 8, 12])
    assert layers.weights(graph[-1]).shape[1] == 12


def test_a_stem_on_an_odd_size_is_left():
    assert ops(rewritten(fold_stems, lambda n: n.conv("x", 3, 16, 3, 2), [1, 3, 7, 8])) == "Conv"


@pytest.mark.parametrize(
    ("scales", "rule", "changed"),
    [
        ([2, 3], {}, True),
        ([4, 1], {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, True),
        ([2, 2], {"coordinate_transformation_mode": "pytorch_half_pixel", "nearest_mode": "round_prefer_ceil"}, True),
        ([2, 2], {"nearest_mode": "floor"}, False),
        ([2, 2], {"mode": "linear"}, False),
        ([2.1, 2.1], {}, False),
    ],
)
def test_a_resize_that_repeats_pixels_becomes_gathers(scales, rule, changed):
    graph = rewritten(
        each_node("Resize")(resize_to_gathers),
        lambda n: n.Resize("x", "", [1.0, 1, *scales], **rule),
    )
    assert ops(graph) == ("Transpose Gather Gather Transpose" if changed else "Resize")


@pytest.mark.parametrize(("settings", "changed"), [({}, True), ({"stride": 2}, False), ({"group": 2}, False)])
def test_a_pointwise_conv_becomes_a_gemm(settings, changed):
    graph = rewritten(
        each_node("Conv")(pointwise_conv_to_gemm),
        lambda n: n.conv("x", 4, 18, **settings),
    )
    assert ops(graph) == ("Transpose Reshape Gemm Reshape Transpose" if changed else "Conv")


def spread_after(rewrite, make, shape=SHAPE):
    """The octaves between the widest and narrowest channel of the last layer's input, as a share of those before."""
    spreads = []

    def measured(editor):
        calibration = Calibration(Noise(editor.model, 32), dict)
        for step in (rewrite, lambda *_: None):
            values = [source(node) for node in layers.layers(editor.graph)]
            channels = measure_channels(editor.model, values, calibration)
            spreads.append(np.ptp(np.log2(channels[values[-1]].widths)))
            drafting = Drafting(editor.model, Recipe(), calibration, ONNX_RUNTIME)
            drafting.channels = channels
            step(drafting)

    rewritten(measured, make, shape)
    return spreads[1] / spreads[0]


@pytest.mark.parametrize(
    ("between", "narrowed"),
    [
        (lambda n, x: n.MaxPool(n.Relu(x), kernel_shape=[2, 2]), True),
        (lambda n, x: n.Add(x, n.Conv(n.LeakyRelu(x), n.normal(4, 4, 1, 1) * UNEVEN)), True),
        (lambda n, x: n.Mul(x, n.Sigmoid(conv(n))), True),
        (lambda n, x: n.Concat(*n.Split(n.Relu(x), axis=1, results=2)[::-1], axis=1), True),
        (lambda n, x: n.Reshape(n.Transpose(n.Reshape(x, [2, 2, 2, 6, 8]), perm=[0, 2, 1, 3, 4]), SHAPE), True),
        (lambda n, x: n.Reshape(n.Transpose(x, perm=[0, 2, 1, 3]), SHAPE), False),
        (lambda n, x: n.Concat(*n.Split(n.Add(x, 0.001), axis=1, results=2), axis=1), False),
        (lambda n, x: n.silu(x), False),
        (lambda n, x: n.Clip(x, 0.0, 6.0), False),
    ],
)
def test_channels_are_evened_out_only_across_what_scales_with_them(between, narrowed):
    share = spread_after(equalize, lambda n: conv(n, between(n, n.Conv("x", n.normal(4, 4, 1, 1) * UNEVEN))))
    assert share < 0.7 if narrowed else share == 1


@pytest.mark.parametrize("anywhere", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_any_factors_on_any_span_keep_the_outputs(seed, anywhere):
    before = prepared(tangle(seed)).model
    editor, random = Editor(before.clone()), np.random.default_rng(seed)
    for _ in range(2):
        spans = find_spans(editor, anywhere)
        channels = measure_channels(editor.model, watched(spans), Calibration(Noise(before, 1), dict))
        for span in spans:
            scale(editor, span, random.uniform(1, 8, span.size), channels)
    assert sqnr_db(before, editor.model, Noise(before, 1), optimize=False) > 90


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, {"strides": [2, 2]}),
        (4, {"strides": [2, 2], "pads": [1] * 4}),
        (3, {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}),
        (3, {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        (8, {"strides": [4, 4], "pads": [2, 5, 0, 7]}),
        (1, {"strides": [3, 3]}),
        (3, {"pads": [1, 0, 2, 1]}),
    ],
)
def test_a_conv_transpose_becomes_convs_with_what_follows_it(size, settings, groups):
    def make(net):
        x = net.ConvTranspose("x", net.normal(4, 2, size, size), net.normal(2 * groups), group=groups, **settings)
        return net.Relu(net.norm(x, 2 * groups))

    found = ops(rewritten(transposed_convs_to_convs, make))
    assert found.startswith("Conv ") and "ConvTranspose" not in found and "Batch" not in found
    assert found.rindex("Relu") < (found + " DepthToSpace").index("DepthToSpace")


@pytest.mark.parametrize("settings", [{"strides": [2, 1]}, {"dilations": [2, 2]}])
def test_an_uneven_conv_transpose_stays(settings):
    graph = rewritten(transposed_convs_to_convs, lambda n: n.ConvTranspose("x", n.normal(4, 2, 3, 3), **settings))
    assert ops(graph) == "ConvTranspose"


@pytest.mark.parametrize(
    ("after", "shuffled"),
    [
        (lambda n, x: n.conv(n.silu(x), 8, 4, 3), False),
        (lambda n, x: n.conv(n.Relu(x), 8, 8, 3, group=8), True),
        (lambda n, x: n.conv(n.Mul(x, n.normal(8, 1, 1)), 8, 4), True),
        (lambda n, x: x, True),
    ],
)
def test_a_channel_multiplier_becomes_plain_depthwise_convs(after, shuffled):
    net = Net(SHAPE)
    before = prepared(net.model(after(net, net.conv("x", 4, 8, 3, 2, group=4)))).model
    split_channel_multipliers(editor := Editor(before.clone()))
    assert all(map(layers.is_depthwise, editor.nodes("Conv")[:2])) and ("Transpose" in ops(editor.graph)) == shuffled
    assert sqnr_db(before, editor.model, Noise(before, 1)) > 100


@pytest.mark.parametrize(("size", "settings", "parts"), [(5, {}, 1), (7, {}, 3), (7, {"stride": 2}, 3), (9, {}, 4)])
def test_a_wide_depthwise_conv_becomes_a_sum_of_narrow_ones(size, settings, parts):
    graph = rewritten(split_wide_depthwise(25), lambda n: n.conv("x", 4, 4, size, group=4, **settings))
    taps = [layers.weights(node)[0].size for node in layers.layers(graph)]
    assert len(taps) == parts and max(taps) <= 25 and sum(taps) == size**2


@pytest.mark.parametrize(("mask", "dropped"), [(0.0, True), (-1e9, True), (-np.inf, False)])
def test_a_guard_against_nan_goes_unless_a_mask_can_cover_a_row(mask, dropped):
    def make(net):
        rows = np.where(np.arange(6)[:, None] == 2, mask, 0.5)
        weights = net.Softmax(net.Add(net.MatMul("x", net.Transpose("x", perm=[0, 1, 3, 2])), rows), axis=-1)
        return net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), "x")

    assert ("Where" not in ops(rewritten(drop_nan_guards, make))) == dropped


def test_an_expand_goes_only_where_the_other_operand_has_the_whole_shape():
    def make(net):
        wide = [net.Expand(net.ReduceMean("x", axes=[axis]), SHAPE) for axis in (2, 3)]
        return net.Div("x", net.Add(net.Mul(*wide), 2.0)), net.Sub(wide[0], "x")

    assert ops(rewritten(drop_expands, make)).count("Expand") == 1


def test_a_normalisation_between_reshapes_is_folded_into_its_gemm():
    def passes(editor):
        run_passes(editor, [matmuls_to_gemms, merge_reshapes, fold_into_layers])

    graph = rewritten(passes, lambda n: n.Relu(n.norm(n.Flatten(n.Mul(n.linear("x", 8, 5), n.normal(5)), axis=3), 5)))
    assert ops(graph) == "Reshape Gemm Relu"


def test_a_layer_normalisation_takes_the_smoothing_into_its_gain():
    gains = np.array([50.0, *[1] * 7])
    net = Net([60, 8])
    before = prepared(
        net.model(net.Gemm(net.LayerNormalization("x", gains, gains), net.normal(8, 3) / gains[:, None]))
    ).model
    editor = run_passes(
        Drafting(before.clone(), Recipe(), Calibration(Noise(before), dict), ONNX_RUNTIME), [equalize, smooth]
    )
    gain = constant(editor.graph[0].inputs[1])
    assert ops(editor.graph) == "LayerNormalization Gemm" and gain.max() / gain.min() < 8
    assert sqnr_db(before, editor.model, Noise(before, 1)) > 100


def test_a_gemms_input_is_smoothed():
    gains = np.array([50.0, *[1] * 7])
    share = spread_after(smooth, lambda n: n.Gemm(n.Mul("x", gains), n.normal(8, 3) / gains[:, None]), [60, 8])
    assert share < 0.7


@pytest.mark.parametrize(
    ("between", "channels"),
    [
        (lambda n, x: n.silu(x), 56),
        (lambda n, x: n.conv(n.Relu(x), 51, 51, 3, group=51), 64),
        (lambda n, x: n.Mul(x, n.normal(51, 1, 1)), 51),
        (lambda n, x: n.Softmax(x, axis=1), 51),
    ],
)
def test_channels_are_padded_for_the_quick_kernel_where_only_convs_would_notice(between, channels):
    net = Net([1, 16, 24, 24])
    before = prepared(net.model(net.conv(between(net, net.conv("x", 16, 51, 3)), 51, 16, 3))).model
    editor = Editor(before.clone())
    pad_channels(editor)
    assert len(layers.weights(editor.nodes("Conv")[0])) == channels
    assert sqnr_db(before, editor.model, Noise(before, 1)) > 100


def test_padding_is_taken_back_where_the_layers_stay_float():
    def widths(model):
        return [len(layers.weights(node)) for node in layers.layers(model.graph)]

    net = Net([1, 16, 48, 48])
    x = net.Sigmoid(net.conv(net.Relu(net.conv("x", 16, 8, 3)), 8, 8, 3, group=8))
    before = prepared(net.model(net.conv(net.Relu(net.conv(x, 8, 7, 3)), 7, 32, 3))).model
    pad_channels(editor := Editor(before.clone()))
    assert widths(editor.model) == [16, 16, 16, 32]
    *floats, last = (node.name for node in editor.graph)
    unpad_channels(Finishing(editor.model, Recipe(), floats, [last]))
    assert widths(editor.model) == [8, 8, 16, 32]
    assert sqnr_db(before, editor.model, Noise(before, 1)) > 100


def test_a_scalar_beside_a_pooled_tensor_takes_its_rank(monkeypatch):
    net = Net([1, 64, 8, 8])
    x = net.HardSigmoid(net.conv(net.GlobalAveragePool(net.Relu(net.conv("x", 64, 512, 3))), 512, 512))
    model = net.model(net.Gemm(net.Flatten(x), net.normal(512, 1000), np.zeros(1000)))
    result = quantized(model, loss_budget=100)
    without_pass(monkeypatch, give_scalars_full_rank)
    (add,) = (node for node in result.model.graph if node.op_type == "Add")
    assert constant(source(source(add, 1).producer())).shape == (1, 1, 1, 1)
    assert sqnr_db(quantized(model, loss_budget=100).model, result.model, result.samples) > 100


@pytest.mark.parametrize(("axis", "expected"), [(1, "ReduceMax Sub Exp ReduceSum Div"), (-1, "Softmax")])
def test_a_softmax_across_planes_is_spelt_out(axis, expected):
    assert ops(rewritten(spell_out_softmaxes, lambda n: n.Softmax("x", axis=axis), [1, 16, 4, 50])) == expected


def test_a_constant_for_each_last_channel_is_repeated_along_a_row():
    (node,) = rewritten(lengthen_constants, lambda n: n.Sub(n.normal(1, 1, 1, 3), "x"), [1, 32, 20, 3])
    assert node.inputs[0].shape == (1, 1, 20, 3)


def test_a_repeated_gate_changes_no_result(monkeypatch):
    net = Net([1, 32, 32, 32])
    x = net.Relu(net.conv("x", 32, 32, 3))
    model = net.model(net.conv(net.Mul(net.Sigmoid(net.conv(net.GlobalAveragePool(x), 32, 32)), x), 32, 32, 3))
    repeated = quantized(model)
    without_pass(monkeypatch, lengthen_gates)
    assert "Tile" in ops(repeated.model.graph)
    assert sqnr_db(quantized(model).model, repeated.model, repeated.samples) > 100


@pytest.mark.parametrize(("slope", "added"), [(0.1, True), (0.01, True), (1.5, False), (-0.2, False)])
def test_a_leak_is_added_with_the_same_result(monkeypatch, tmp_path, slope, added):
    net = Net([1, 32, 32, 32])
    model = net.model(net.conv(net.LeakyRelu(net.conv("x", 32, 32, 3), alpha=slope), 32, 32, 3))
    result = quantized(model, loss_budget=100)
    without_pass(monkeypatch, add_leaks)
    assert ("QLinearAdd" if added else "QLinearLeakyRelu") in kernels(result.model, tmp_path)
    assert sqnr_db(quantized(model, loss_budget=100).model, result.model, result.samples) > 50


@pytest.mark.parametrize("settings", [{}, {"format": "qoperator"}, {"activations": "int8"}])
def test_a_float_conv_is_pooled_before_it_is_rounded(monkeypatch, tmp_path, settings):
    net = Net([1, 3, 64, 64])
    x = net.MaxPool(net.Relu(net.conv("x", 3, 32, 3, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    model = net.model(net.classify(net.Relu(net.conv(net.Relu(net.conv(x, 32, 64, 3)), 64, 64, 3)), 64))
    settings = settings | {"kept": frozenset({"Conv_0"}), "loss_budget": 100}
    result = quantized(model, **settings)
    without_pass(monkeypatch, pool_before_rounding)
    plain = quantized(model, **settings).model
    for each, is_first in ((result.model, True), (plain, False)):
        order = kernels(each, tmp_path)
        assert (order.index("MaxPool") < order.index("QuantizeLinear")) == is_first
    assert sqnr_db(plain, result.model, result.samples) > 100


def test_the_places_of_a_pools_maxima_are_not_shielded():
    net = Net(SHAPE)
    values, places = net.MaxPool("x", kernel_shape=[2, 2], results=2)
    model = ir.from_proto(net.model(net.QuantizeLinear(values, 0.01), net.Reshape(places, [-1])))
    pool_before_rounding(Finishing(model, Recipe(), [node.name for node in model.graph]))
    assert ops(model.graph) == "MaxPool Sum QuantizeLinear Reshape"
    assert source(model.graph[-1]).name == places


@pytest.mark.parametrize("rule", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("goal", [([1, 1, 2.5, 3],), ("", [2, 21, 19, 13]), ("", [2, 21, 4, 5])])
def test_a_bilinear_resize_runs_with_channels_last(rule, goal):
    def make(net):
        goals = [np.array(each, "f4" if len(goal) == 1 else "i8") if each else "" for each in goal]
        return net.Resize("x", "", *goals, mode="linear", coordinate_transformation_mode=rule)

    assert ops(rewritten(interpolate_channels_last, make, [2, 21, 6, 8])) == "Transpose Reshape Resize Transpose"


@pytest.mark.parametrize(
    ("channels", "mode", "blocked"), [(3, "linear", False), (16, "cubic", False), (16, "linear", True)]
)
def test_a_resize_stays_where_channels_last_is_no_quicker(channels, mode, blocked):
    def make(net):
        x = net.Relu(net.conv("x", channels, channels)) if blocked else "x"
        return net.Resize(x, "", [1.0, 1, 2, 2], mode=mode)

    assert "Transpose" not in ops(rewritten(interpolate_channels_last, make, [1, channels, 6, 8]))


def test_transposes_cancel_across_a_detectors_rows():
    def make(net):
        maps = [net.Transpose(x, perm=[0, 3, 1, 2]) for x in ("x", net.Neg("x"))]
        rows = net.Concat(*(net.Reshape(net.Sigmoid(x), [1, 20, 48]) for x in maps), axis=2)
        return net.Transpose(rows, perm=[0, 2, 1])

    assert "Transpose" not in ops(rewritten(join_transposes, make, [1, 6, 8, 20]))


def test_a_transpose_whose_result_has_another_reader_stays():
    def make(net):
        turned = net.Transpose("x", perm=[0, 3, 1, 2])
        return net.Transpose(net.Reshape(turned, [1, 20, 48]), perm=[0, 2, 1]), net.Relu(turned)

    assert ops(rewritten(join_transposes, make, [1, 6, 8, 20])).count("Transpose") == 2


def regrouped(net, x):
    """Transposes, with random Reshapes, activations, Concats and Splits between them. Some undo the one before."""
    random, shape = net.random, np.array(net.shape)
    for _ in range(random.integers(1, 4)):
        order = random.permutation(len(shape))
        x, shape = net.Transpose(x, perm=order.tolist()), shape[order]
        for step in random.choice(["merge", "divide", "activate", "concat", "split"], random.integers(3)):
            axis = int(random.integers(len(shape)))
            if step == "activate":
                x = net.Clip(x, -0.5, 0.7) if axis % 2 else net.LeakyRelu(x, alpha=0.3)
            elif step == "concat":
                x, shape[axis] = net.Concat(x, net.Neg(x), axis=axis - len(shape)), 2 * shape[axis]
            elif step == "split" and shape[axis] > 2:
                x, shape[axis] = net.Split(x, [2, shape[axis] - 2], axis=axis, results=2)[1], shape[axis] - 2
            elif step == "divide" and shape[axis] % 2 == 0:
                x = net.Reshape(x, shape := np.array([*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :]]))
            elif step == "merge" and axis:
                merged = shape[axis - 1] * shape[axis]
                x = net.Reshape(x, shape := np.array([*shape[: axis - 1], merged, *shape[axis + 1 :]]))
    order = np.argsort(order) if len(order) == len(shape) else random.permutation(len(shape))
    return net.Transpose(x, perm=order.tolist())


def test_joining_any_transposes_keeps_the_values():
    def transposes_left(rewrite, seed):
        def make(net):
            net.random = np.random.default_rng(seed)
            return regrouped(net, "x")

        return ops(rewritten(rewrite, make, [[2, 4, 6, 16], [1, 6, 1, 32], [6, 6, 6]][seed % 3])).count("Transpose")

    fewer = [transposes_left(join_transposes, seed) < transposes_left(lambda _: None, seed) for seed in range(60)]
    assert sum(fewer) > 15


def test_a_stem_that_stays_float_is_unfolded():
    def fold_and_unfold(editor):
        fold_stems(editor)
        assert "Transpose" in ops(editor.graph)
        unfold_stems(Finishing(editor.model, Recipe(), [node.name for node in editor.graph]))

    assert ops(rewritten(fold_and_unfold, lambda n: n.conv("x", 3, 16, 3, 2), [1, 3, 8, 8])) == "Conv"


@pytest.mark.parametrize(("size", "pads"), [(3, [1] * 4), (3, [0, 0, 1, 1]), (6, [2] * 4), (7, [3] * 4), (2, [0] * 4)])
def test_a_stem_that_was_rescaled_while_folded_keeps_its_new_weights(size, pads):
    net, gains = Net([1, 3, 16, 12]), np.linspace(0.1, 9, 16, dtype="f4").reshape(-1, 1, 1, 1)
    editor = Editor(prepared(net.model(net.Conv("x", net.normal(16, 3, size, size), strides=[2, 2], pads=pads))).model)
    (stem,) = editor.nodes("Conv")
    before = layers.weights(stem)
    fold_stems(editor)
    assert layers.weights(stem).shape[1] == 12
    editor.set_input(stem, 1, layers.weights(stem) * gains)
    unfold_stems(Finishing(editor.model, Recipe(), [stem.name]))
    np.testing.assert_array_equal(layers.weights(stem), before * gains)


def test_subnormal_weights_become_zeros():
    sizes = np.array([1, 1e-10, 1e-30, 1e-40]).reshape(4, 1, 1, 1)
    (node,) = rewritten(flush_tiny_weights, lambda n: n.Conv("x", n.normal(4, 4, 1, 1) * sizes))
    assert layers.weights(node).any(axis=(1, 2, 3)).tolist() == [True, True, False, False]
