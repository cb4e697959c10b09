"""The recipe's choices, carried over to LiteRT's int8 kernels."""

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph.difference import Difference
from stages.targets.litert import convert
from stages.targets.litert.program import FLOAT, INT8
from tests.litert.building import converted, inside, passes_its_proof, sqnr_db
from tests.quantize.networks import FAMILIES, Net, tangle

pytestmark = pytest.mark.pipeline


def tensors(program):
    return [tensor for operator in program.operators for tensor in (*operator.inputs, *operator.outputs)]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "volume"])
def test_the_file_is_as_accurate_as_the_recipes_own_simulation(family):
    result = converted(FAMILIES[family](), "int8")
    difference = Difference()
    for expected, simulated in zip(result.proof.expected, result.proof.simulated, strict=True):
        difference.add(*expected.values(), *simulated.values())
    simulated = difference.sqnr_db
    assert sum(tensor.dtype == INT8 and tensor.data is not None for tensor in tensors(result.program)) >= 2
    assert sqnr_db(result) > simulated - 3
    # LiteRT's own kernels round less exactly.
    assert min(sqnr_db(result, "builtin"), sqnr_db(result, "2.14")) > simulated - 8


@pytest.mark.parametrize("family", ["mobile", "shuffle", "dense", "unet", "perceptron"])
def test_integer_only_has_no_float_tensor(family):
    result = converted(FAMILIES[family](), "integer_only")
    assert FLOAT not in {tensor.dtype for tensor in tensors(result.program)}
    assert {port.tensor.dtype for port in (*result.program.inputs, *result.program.outputs)} == {INT8}
    for runtime in ("xnnpack", "builtin", "2.14", "micro"):
        assert sqnr_db(result, runtime) > 20 and passes_its_proof(result, runtime)


def test_integer_only_is_not_refused_for_rounding_what_the_recipe_leaves_in_float():
    """The sum has a wide range, so that its rounding is most of the error."""
    net = Net([1, 3, 8, 8])
    offsets = np.linspace(-20, 20, 8)
    result = converted(net.model(net.Sub(net.Add(net.conv("x", 3, 4), offsets), offsets)), "integer_only")
    assert sqnr_db(result) < 25 and passes_its_proof(result)


@pytest.mark.parametrize("precision", ["fp32", "int8", "integer_only"])
@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 150))])
def test_any_graph_gives_a_close_file(seed, precision):
    result = converted(tangle(seed), precision)
    for runtime in ("xnnpack", "2.14", *["micro"] * (precision == "integer_only")):
        assert sqnr_db(result, runtime) > {"fp32": 80, "int8": 20, "integer_only": 15}[precision], runtime
        assert precision == "fp32" or passes_its_proof(result, runtime), runtime


def test_integer_only_names_the_float_nodes_and_a_cut():
    net = Net([1, 3, 8, 8])
    with pytest.raises(UserError, match=r"(?s)Exp .*: Exp_1\n  Sqrt .*: Sqrt_2\n`cut: \{outputs: \[\"Conv_0_0\"\]\}`"):
        converted(net.model(net.Sqrt(net.Exp(net.conv("x", 3, 4)))), "integer_only")


def test_integer_only_refuses_to_put_boxes_and_scores_on_one_scale():
    with pytest.raises(UserError, match=r"(?s)Concat \(its inputs' ranges are too far apart.*cut: \{outputs: auto\}"):
        converted(FAMILIES["detector"](), "integer_only")


def test_a_layer_that_is_kept_float_reads_float_weights():
    result = converted(FAMILIES["dense"](), "int8", kept=frozenset({"Conv_0"}))
    first, second = [operator for operator in result.program.operators if operator.code == "CONV_2D"][:2]
    assert (first.node, first.inputs[1].dtype, second.inputs[1].dtype) == ("Conv_0", FLOAT, INT8)


@pytest.mark.parametrize(("size", "pads"), [(3, [1] * 4), (3, [0, 0, 1, 1]), (6, [2] * 4), (7, [3] * 4), (2, [0] * 4)])
def test_a_folded_stem_gives_the_same_integers(monkeypatch, size, pads):
    net = Net([2, 3, 12, 16])
    model = net.model(net.conv(net.Relu(net.conv("x", 3, 8, size, 2, pads=pads)), 8, 4))
    folded = converted(model, "int8")
    monkeypatch.setattr(convert, "QUICKENING", ())
    plain = converted(model, "int8")
    first = (next(each for each in result.program.operators if each.code == "CONV_2D") for result in (folded, plain))
    assert [conv.inputs[0].shape[3] for conv in first] == [6, 3]
    np.testing.assert_equal(*(inside("run", each.program, each.samples) for each in (folded, plain)))


def wide_depthwise(net, x):
    return net.conv(x, 8, 8, 7, group=8)


def lone_relu(net, x):
    return net.Add(x, net.conv(net.Relu(x), 8, 8, 3))


def gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)


def nan_guard(net, x):
    weights = net.Softmax(net.MatMul(x, x), axis=-1)
    return net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), x)


def border_of_ones(net, x):
    return net.conv(net.Pad(x, [0, 0, 0, 0, 0, 1, 0, 0], 1.0), 9, 8)


def patch_merging(net, x):
    parts = (net.Slice(x, [row, column], [12, 12], [2, 3], [2, 2]) for row in (0, 1) for column in (0, 1))
    return net.conv(net.Concat(*parts, axis=1), 32, 8)


def expanded_gate(net, x):
    return net.Mul(x, net.Expand(net.Sigmoid(net.GlobalAveragePool(x)), [1, 8, 12, 12]))


def depthwise_upsampling(net, x):
    return net.ConvTranspose(x, net.normal(8, 1, 4, 4, scale=0.4), group=8, strides=[2, 2], pads=[1] * 4)


def channel_multiplier(net, x):
    return net.conv(net.conv(x, 8, 16, 3, 2, group=8), 16, 8)


SLOW_PATTERNS = (
    *(wide_depthwise, lone_relu, gelu, nan_guard, border_of_ones, patch_merging, expanded_gate),
    *(depthwise_upsampling, channel_multiplier),
)


@pytest.mark.parametrize("pattern", SLOW_PATTERNS)
def test_a_common_pattern_stays_on_xnnpacks_quick_kernels(pattern):
    net = Net([1, 3, 12, 12])
    result = converted(net.model(net.conv(pattern(net, net.conv("x", 3, 8, 3)), 8, 8, 3)), "int8")
    assert not inside("outside_xnnpack", result.program)
    for operator in (each for each in result.program.operators if each.code == "DEPTHWISE_CONV_2D"):
        assert operator.options["depthMultiplier"] == 1 and np.prod(operator.inputs[1].shape[1:3]) <= 25
    assert sqnr_db(result) > 25 and passes_its_proof(result) and passes_its_proof(result, "2.14")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_depthwise_conv_transpose_keeps_its_few_weights(precision):
    net = Net([1, 8, 12, 12])
    result = converted(net.model(depthwise_upsampling(net, "x")), precision)
    assert (
        sum(each.data.size for each in tensors(result.program) if len(each.shape) == 4 and each.data is not None) == 128
    )
    assert sqnr_db(result) > (80 if precision == "fp32" else 30)
