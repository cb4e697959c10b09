"""Any operator, with any attributes, between integer layers: a stock ONNX Runtime must compute what the file says."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization

from stages.lib.declare.errors import UserError
from stages.lib.int8.explain import explain
from stages.prepare.canonical import NEWEST_OPSET
from stages.targets.quantize.finishing import shield_float_nodes
from stages.targets.quantize.optimizer_check import gross_difference
from tests.quantize.building import artifact, build_targets, kernels, quantized, sqnr_db, without_pass
from tests.quantize.networks import Net

CHANNELS, SIDE = 16, 7
SAMPLES = np.random.default_rng(0).uniform(-1, 1, (8, 1, 3, SIDE, SIDE)).astype("f4")


def around(odd, opset):
    """The node that `odd` adds, with Convs on both sides."""
    net = Net([1, 3, SIDE, SIDE])
    x = odd(net, net.Relu(net.conv("x", 3, CHANNELS, 3)))
    return net.model(net.conv(net.Relu(net.conv(x, CHANNELS, CHANNELS, 3)), CHANNELS, 16), opset=opset)


def ceil_pool(net, x):
    return net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1)


ODD = {
    "ceil": (17, ceil_pool),
    "dilated": (19, lambda net, x: net.AveragePool(x, kernel_shape=[5, 5], pads=[2] * 4, dilations=[1, 1])),
    "padded": (18, lambda net, x: net.Pad(x, [1, 1, 1, 1], "", [2, 3], mode="reflect")),
}


@pytest.mark.parametrize("settings", [{}, {"kept": "odd"}, {"kept": "odd", "keep_float": [], "reduce_range": True}])
@pytest.mark.parametrize("case", ODD)
def test_a_node_that_the_runtime_fuses_wrongly_stays_float(case, settings, tmp_path):
    model = around(ODD[case][1], ODD[case][0])
    result = quantized(model, **settings | {"kept": frozenset([model.graph.node[2].name] if settings else [])})
    assert sqnr_db(result.source, result.model, result.samples) > 28
    assert "QLinearAveragePool" not in kernels(result.model, tmp_path)


@pytest.mark.parametrize("op", ["Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool"])
def test_a_listed_node_gets_no_integer_kernel(op, tmp_path):
    result = quantized(around(lambda net, x: getattr(net, op)(x), 17), kept=frozenset([f"{op}_2"]))
    assert f"QLinear{op}" not in kernels(result.model, tmp_path)


def random_operator(random, opset):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    def window(dilates):
        size = [pick(2, 3), pick(2, 3)]
        padding = pick({}, {"pads": [pick(0, 1) for _ in range(4)]}, {"auto_pad": pick("SAME_UPPER", "SAME_LOWER")})
        dilation = {"dilations": [pick(1, 2)] * 2} if dilates and "auto_pad" not in padding and pick(0, 1) else {}
        return {"kernel_shape": size, "strides": [pick(1, 2), pick(1, 2)], **padding, **dilation}

    def pool(net, x):
        op = pick("AveragePool", "AveragePool", "MaxPool", "LpPool")
        since = {"AveragePool": 19, "MaxPool": 10, "LpPool": 18}[op]
        extra = {"count_include_pad": pick(0, 1)} if op == "AveragePool" else {}
        extra |= {"ceil_mode": pick(0, 1)} if op != "LpPool" else {}
        return getattr(net, op)(x, **window(opset >= since), **extra)

    def pad(net, x):
        mode = pick("constant", "reflect", "edge", *["wrap"] * (opset >= 19))
        amounts, value = [pick(0, 1, 2) for _ in range(4)], pick("", 0.0, 0.5)
        if opset >= 18 and pick(0, 1):
            return net.Pad(x, amounts, value, pick([2, 3], [-1, -2]), mode=mode)
        return net.Pad(x, [0, 0, *amounts[:2], 0, 0, *amounts[2:]], value, mode=mode)

    def resize(net, x):
        rules = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
        settings = {
            "mode": pick("nearest", "linear", "linear", "cubic"),
            "coordinate_transformation_mode": pick(*rules),
        }
        settings["nearest_mode"] = pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        sides, scales = [pick(4, 14, 14, 21), 14], [pick(0.5, 1.5, 2.0, 2.0), 2.0]
        if opset >= 18 and pick(0, 1):
            return net.Resize(x, "", *pick((scales,), ("", sides)), axes=pick([2, 3], [3, 2]), **settings)
        return net.Resize(x, "", *pick(([1.0, 1.0, *scales],), ("", [1, CHANNELS, *sides])), **settings)

    def conv(net, x):
        settings, group = window(True), pick(1, 2, CHANNELS)
        weights = net.normal(CHANNELS, CHANNELS // group, *settings["kernel_shape"], scale=(group / 64) ** 0.5)
        return pick(net.Conv, net.ConvTranspose)(x, weights, group=group, **settings)

    def reduce(net, x):
        op, axes = pick(net.ReduceMean, net.ReduceMax), pick([2, 3], [-1], [2])
        return net.Add(x, op(x, axes) if opset >= 18 else op(x, axes=axes))

    def split(net, x):
        sizes = pick(([5, 11],), ())
        settings = {"num_outputs": 2} if opset >= 18 and not sizes else {}
        return net.Concat(*net.Split(x, *sizes, axis=pick(1, -3), results=2, **settings)[::-1], axis=pick(1, -3))

    functions = ["Sigmoid", "Tanh", "Elu", "Softplus", "Abs", "Neg"]
    functions += [op for op, since in (("HardSwish", 14), ("Mish", 18), ("Gelu", 20), ("Swish", 24)) if opset >= since]
    return pick(
        *[pool, pad, resize, conv] * 3,
        reduce,
        split,
        lambda net, x: getattr(net, pick(*functions))(net.Sub(x, 0.5)),
        lambda net, x: pick(net.LeakyRelu, net.HardSigmoid)(
            net.conv(x, CHANNELS, CHANNELS), alpha=pick(-0.3, 0.2, 2.0)
        ),
        lambda net, x: pick(net.Softmax, net.LogSoftmax)(x, axis=pick(1, 2, -1)),
        lambda net, x: net.Slice(x, [pick(0, 1)], [pick(6, 99)], [pick(2, -1)], [pick(1, 2)]),
        lambda net, x: net.Gather(x, [3, -1, 0, 0], axis=pick(2, -1)),
        lambda net, x: net.Tile(x, [1, 1, pick(1, 2), 2]),
        lambda net, x: net.DepthToSpace(net.conv(x, CHANNELS, 4 * CHANNELS), blocksize=2, mode=pick("DCR", "CRD")),
        lambda net, x: pick(net.Add, net.Mul, net.Sub, net.Max, net.Min)(x, net.conv(x, CHANNELS, pick(1, CHANNELS))),
        lambda net, x: net.Where(net.normal(SIDE, SIDE) > 0, x, net.conv(x, CHANNELS, CHANNELS)),
        lambda net, x: net.InstanceNormalization(x, np.ones(CHANNELS), np.zeros(CHANNELS)),
    )


VARIANTS = [{}, {}, {"format": "qoperator"}, {"activations": "int8"}, {"symmetric": True}]


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 400))])
def test_any_operator_means_the_same_with_and_without_the_optimizer(seed):
    random = np.random.default_rng(seed)
    opset = int(random.choice([13, 17, 18, 19, 21, 23, NEWEST_OPSET]))
    result = quantized(around(random_operator(random, opset), opset), **VARIANTS[seed % len(VARIANTS)])
    assert gross_difference(result.model, result.source, result.samples) is None
    assert sqnr_db(result.source, result.model, result.samples) > 22


def test_a_wrong_fusion_stops_the_default_recipe(project, monkeypatch):
    without_pass(monkeypatch, shield_float_nodes)
    with pytest.raises(UserError, match=r"its output 'Conv_5_0' is off .* right with ONNX Runtime's optimizer off"):
        build_targets(project, around(ceil_pool, 17), SAMPLES, t={})
    assert not artifact(project, "t").exists()


def test_a_wrong_fusion_in_another_file_is_called_out(project, capsys):
    class Reader(quantization.CalibrationDataReader):
        remaining = iter(SAMPLES)

        def get_next(self):
            return next(({"x": sample} for sample in self.remaining), None)

    model = around(ceil_pool, 17)
    quantization.quantize_static(around(ceil_pool, 17), project.root / "data/old.onnx", Reader())
    build_targets(project, model, SAMPLES, old={"from": "data/old.onnx"}, ours={})
    assert capsys.readouterr().err.count("with its optimizer than without") == 1
    project.run_stages("benchmark@old")
    assert project.read_json("metrics/old.speed.json")["optimizer_sqnr_db"] < 20
    assert "old: ONNX Runtime computes other values" in capsys.readouterr().err


@pytest.mark.parametrize("keep_float", ["auto", []])
def test_symmetric_makes_every_zero_point_zero(keep_float):
    def odd(net, x):
        return net.Mul(net.HardSigmoid(net.Add(net.silu(net.conv(x, CHANNELS, CHANNELS)), -0.5)), x)

    result = quantized(around(odd, 17), symmetric=True, keep_float=keep_float, reduce_range=True)
    pairs = [node for node in result.model.graph if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    zeros = [node.inputs[2].const_value.numpy() for node in pairs]
    assert len(zeros) > 10 and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert sqnr_db(result.source, result.model, result.samples) > 24


def test_signed_activations_load_at_a_new_opset_beside_float_reshapes():
    net = Net([1, 3, 8, 8])
    x = net.conv(net.Relu(net.conv(net.Transpose("x", perm=[0, 1, 3, 2]), 3, 16, 3, 2)), 16, 16, 3)
    result = quantized(net.model(net.Tanh(net.Reshape(x, [1, 16, -1])), opset=21), symmetric=True)
    assert sqnr_db(result.source, result.model, result.samples) > 25


def test_every_kind_of_layer_counts_in_the_arithmetic():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        g (float[1, 4, 8, 8] x, float[6, 4, 3, 3] k, float[5, 1, 8] s, float[1, 12, 8] w, float[1, 12, 3] r,
           float[2, 7] a, float[7, 3] b, float[1, 2, 5, 4] q, float[1, 2, 9, 4] kv)
        => (float[1, 6, 6, 6] c, float[5, 1, 1, 3] l, float[2, 3] e, float[2, 3] f, float[1, 2, 5, 4] t,
            float[2, 3] m) {
            c = com.microsoft.FusedConv <activation = "Relu"> (x, k)
            l = LSTM <hidden_size = 3> (s, w, r)
            e = Einsum <equation = "...j,jk->...k"> (a, b)
            f = com.microsoft.FusedGemm <activation = "Relu"> (a, b)
            t = Attention(q, kv, kv)
            [plain] m = MatMul(a, b)
        }""")
    explanation = explain(ir.from_proto(model), {"plain"}, {}, {})
    counts = [row["multiplications"] for row in explanation["layers"]]
    assert counts == [6 * 36 * 36, 5 * 12 * (8 + 3), 42, 42, 2 * 2 * 5 * 9 * 4, 42]
    assert explanation["integer_share"] == round(42 / sum(counts), 4)
