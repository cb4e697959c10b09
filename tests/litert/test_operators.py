"""Each operator over its attributes, in LiteRT against ONNX Runtime."""

import copy
import itertools

import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto

from stages.lib.declare.errors import UserError
from stages.targets.litert.convert import Converter
from tests.coreml.families import FAMILIES, floats
from tests.coreml.sketch import Sketch
from tests.litert.building import converted, run, sqnr_db
from tests.quantize import networks
from tests.quantize.networks import Net
from tests.support.models import parse, prepared

pytestmark = pytest.mark.pipeline


def without_unsupported(sketch):
    """Convolutions and pools in three dimensions, and scatters that add or write at computed places."""
    sketch = copy.copy(sketch)
    volumes = {name for name, array in sketch.feeds.items() if array.ndim == 5}
    dropped = [
        node
        for node in sketch.nodes
        if (node.op_type in ("Conv", "MaxPool") and node.input[0] in volumes)
        or node.op_type == "ScatterElements"
        or any(each.name == "reduction" and each.s == b"add" for each in node.attribute)
    ]
    sketch.nodes = [node for node in sketch.nodes if node not in dropped]
    sketch.labels = {name: text for name, text in sketch.labels.items() if all(name not in n.output for n in dropped)}
    return sketch


def more_windows():
    g = Sketch()
    x, line = g.input(2, 4, 9, 8), g.input(2, 4, 9)
    for stride, pads in itertools.product((1, 2, 3), ([0] * 4, [1] * 4, [0, 0, 1, 1], [2, 0, 3, 1])):
        window = {"strides": [stride, 2], "pads": pads}
        g.out("Conv", x, g.normal(8, 1, 3, 2), g.normal(8), group=4, dilations=[2, 1], **window)
        g.out("ConvTranspose", x, g.normal(4, 3, 4, 3), g.normal(3), **window)
        g.out("MaxPool", g("Relu", x), kernel_shape=[4, 3], **window)
    g.out("ConvTranspose", x, g.normal(4, 1, 2, 2), group=4, dilations=[2, 3], strides=[2, 2])
    g.out("ConvTranspose", x, g.normal(4, 2, 1, 1), strides=[2, 2], output_padding=[1, 1])
    g.out("ConvTranspose", line, g.normal(4, 2, 3), strides=[2], pads=[1, 0])
    g.out("Conv", line, g.normal(4, 1, 3), group=4, strides=[2], pads=[2, 0])
    for name in ("MaxPool", "AveragePool"):
        g.out(name, line, kernel_shape=[3], strides=[2], pads=[1, 0])
    return g


def on_permuted_axes():
    """Every rule again, on a tensor whose axes lie in another order than ONNX has them."""
    g = Sketch()
    x, other = g("Conv", g.input(2, 3, 4, 6), g.normal(8, 3, 1, 1)), g.input(2, 8, 4, 6)
    indices = g.input(values=np.array([-1, 0, 2]))
    for axis in range(4):
        g.out("Softmax", x, axis=axis)
        g.out("Concat", x, other, g.normal(2, 8, 4, 6), axis=axis)
        g.out("Split", x, axis=axis, num_outputs=2, count=2)
        g.out("TopK", x, [2], axis=axis, count=2)
        g.out("CumSum", x, np.int64(axis))
        g.out("Slice", x, [-1], [-9], [axis], [-2])
        g.out("Gather", x, [1, 0, 1], axis=axis)
        g.out("Flatten", x, axis=axis)
        g.out("LayerNormalization", x, g.normal(*(2, 8, 4, 6)[axis:]), axis=axis)
        for keep in (0, 1):
            g.out("ReduceSum", x, [axis], keepdims=keep)
            g.out("ArgMin", x, axis=axis, keepdims=keep)
    for dims in ([2, 2, 4, 4, 6], [2, 8, 24], [16, 4, 6], [2, 32, 6], [1, 2, 8, 1, 24], [2, 4, 8, 6], [6, 64]):
        g.out("Reshape", x, dims)
    for order in ([0, 2, 3, 1], [3, 1, 0, 2], [0, 1, 3, 2]):
        g.out("Transpose", x, perm=order)
    for operand in (other, g.input(6), g.input(8, 1, 1), g.normal(4, 1), g.input(3, 1, 1, 1, 1)):
        g.out("Sub", operand, x)
    g.out("Gather", x, indices, axis=1)
    g.out("GatherElements", x, g("Expand", indices, [2, 8, 4, 3]), axis=3)
    g.out("GatherND", x, g("Reshape", indices, [1, 3]))
    g.out("Pad", x, [0, 1, 2, 0, 1, 0, 0, 3], 1.5)
    g.out("Tile", x, [1, 2, 3, 1])
    g.out("MatMul", x, g.normal(6, 3))
    g.out("MatMul", x, g("Transpose", other, perm=[0, 1, 3, 2]))
    g.out("Resize", g("Transpose", x, perm=[0, 2, 3, 1]), None, floats(1, 2, 2, 1), mode="linear")
    g.out("Elu", x, alpha=0.3)
    g.out("Cast", g("Greater", x, 0.0), to=TensorProto.UINT8)
    return g


def five_axes():
    g = Sketch()
    for dims in ((1, 3, 4, 2, 6), (2, 3, 4, 2, 6)):
        x = g.input(*dims)
        for axis in range(5):
            g.out("Softmax", x, axis=axis)
            g.out("Concat", x, g.normal(*dims), axis=axis)
            g.out("Slice", x, [dims[axis] // 2], [9], [axis])
            g.out("Slice", x, [-1], [-9], [axis], [-1])
            g.out("Gather", x, [0, -1, 0], axis=axis)
            g.out("CumSum", x, np.int64(axis))
            g.out("TopK", x, [1], axis=axis, count=2)
            g.out("Pad", x, [(side == axis) * 2 for side in range(10)])
            g.out("Tile", x, [1 + (side == axis) for side in range(5)])
            g.out("Mul", x, g.normal(*(length if side == axis else 1 for side, length in enumerate(dims))))
            for keep in (0, 1):
                g.out("ReduceSum", x, [axis], keepdims=keep)
                g.out("ArgMax", x, axis=axis, keepdims=keep)
        for order in ([0, 2, 1, 3, 4], [4, 3, 2, 1, 0], [0, 3, 1, 4, 2]):
            g.out("Transpose", x, perm=order)
        g.out("MatMul", x, g("Transpose", x, perm=[0, 1, 2, 4, 3]))
        g.out("Sigmoid", x)
    return g


SKETCHES = {name: without_unsupported(sketch) for name, sketch in FAMILIES.items()}
SKETCHES |= {sketch.__name__: sketch() for sketch in (more_windows, on_permuted_axes, five_axes)}


@pytest.mark.parametrize("family", SKETCHES)
def test_an_operator_computes_what_onnx_runtime_does(family):
    sketch = SKETCHES[family]
    model = ir.from_proto(sketch.proto())
    program = Converter(model.graph, {}).to_float(model)
    for runtime in ("xnnpack", "builtin", "2.14"):
        sketch.assert_same(run(program, [sketch.feeds], runtime)[0])


def test_only_inputs_and_outputs_have_five_axes_and_constants_have_their_partners_rank():
    model = ir.from_proto(SKETCHES["five_axes"].proto())
    operators = [each for each in Converter(model.graph, {}).to_float(model).operators if each.code != "RESHAPE"]
    assert max(len(tensor.shape) for each in operators for tensor in (*each.inputs, *each.outputs)) == 4
    assert {len(tensor.shape) for each in operators if each.code == "MUL" for tensor in each.inputs} == {4}


@pytest.mark.parametrize("family", ["mobile", "dense", "unet"])
def test_a_convolutional_network_has_no_transpose(family):
    result = converted(networks.FAMILIES[family]())
    assert "TRANSPOSE" not in result.codes
    assert sqnr_db(result) > 90


def test_only_a_channel_shuffle_itself_transposes():
    assert converted(networks.shuffle()).codes.count("TRANSPOSE") == 4


@pytest.mark.parametrize("halved", ["input", "gate", "product"])
def test_a_written_out_gelu_is_one_operator(halved):
    net = Net([1, 3, 8, 8])

    def half(name, value):
        return net.Mul(value, 0.5) if halved == name else value

    gate = half("gate", net.Add(net.Erf(net.Div("x", 2**0.5)), 1.0))
    result = converted(net.model(half("product", net.Mul(half("input", "x"), gate))))
    assert result.codes == ["GELU"]
    assert sqnr_db(result) > 90


def test_a_recurrent_layer_may_give_only_its_last_state():
    text = 'g (float[5, 1, 3] x) => (float[1, 1, 4] last) { "", last = LSTM <hidden_size = 4> (x, w, r) }'
    assert sqnr_db(converted(parse(text, w=(1, 16, 3), r=(1, 16, 4)))) > 90


def test_every_unsupported_node_is_listed_with_a_cut():
    model = parse(
        """net (float[1, 3, 8, 8] x) => (int64[4, n] places, float[1, 4] determinants, float[1, 4, 8, 8] cubic) {
            [conv] a = Conv(x, w)
            [search] places = NonZero(a)
            [det] determinants = Det(a)
            [sample] cubic = GridSample <mode = "bicubic"> (a, grid)
        }""",
        w=(4, 3, 1, 1),
        grid=(1, 8, 8, 2),
    )
    source = prepared(model).model
    with pytest.raises(UserError) as error:
        Converter(source.graph, {}).to_float(source)
    assert str(error.value).splitlines()[1:4] == [
        "  NonZero (its output's shape depends on the data): search",
        "  Det (edgekiln has no conversion for it): det",
        "  GridSample (not with these attributes or inputs): sample",
    ]
    assert "`cut: {outputs: " in str(error.value)
