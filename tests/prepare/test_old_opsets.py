"""Every operator whose form changed between opsets 7 and 13 gives the same result once it is prepared."""

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.graph.runtime import Session
from tests.support.models import parse, prepared

CHANNEL, ELEMENT = (3,), (3, 6, 6)
WEIGHTS = {
    "c": np.random.default_rng(0).uniform(0.5, 2, CHANNEL).astype("f4"),
    "e": np.random.default_rng(1).uniform(0.5, 2, ELEMENT).astype("f4"),
    "w": (3, 3, 3, 3),
    "slope": (3, 1, 1),
    "shrink": np.array([1, 1, 0.7, 0.7], "f4"),
    "grow": np.array([1, 1, 1.5, 2.5], "f4"),
    "nothing": np.zeros(0, "f4"),
    "sizes": np.array([1, 3, 9, 4]),
    "one": np.array([1]),
    "three": np.array([3]),
    "places": np.array([[[[2, 0]]]]),
    "updates": (1, 1, 1, 2),
}
TF_MODE = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
CASES = [
    (range(7, 9), "y = BatchNormalization <spatial = 0> (x, e, e, e, e)"),
    (range(7, 9), "y = BatchNormalization <spatial = 1> (x, c, c, c, c)"),
    (range(7, 10), "y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0]> (x)"),
    (range(7, 10), "y = Affine <alpha = 2.0, beta = 0.5> (x)"),
    (range(7, 10), "y = Scale <scale = 2.0> (x)"),
    (range(7, 10), "y = ScaledTanh <alpha = 2.0, beta = 0.5> (x)"),
    (range(7, 10), "y = ParametricSoftplus <alpha = 2.0, beta = 0.5> (x)"),
    (range(7, 10), "y = Crop <border = [1, 2, 0, 1]> (x)"),
    (range(7, 10), "y = Crop <border = [1, 2, 0, 0], scale = [2, 3]> (x)"),
    (range(7, 10), "y = DynamicSlice(x, one, three, three)"),
    (range(7, 10), "y = Slice <starts = [1, -4], ends = [3, 100], axes = [1, 3]> (x)"),
    (range(7, 10), "y, i = TopK <k = 2, axis = 2> (x)"),
    (range(7, 11), "y = Clip <min = 0.25> (x)"),
    (range(7, 11), "y = Clip <max = 0.25> (x)"),
    (range(7, 11), "y = Pad <pads = [0, 0, 1, 2, 0, 0, 3, -1], value = 2.0> (x)"),
    (range(7, 11), 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 3, 1], mode = "reflect"> (x)'),
    (range(7, 12), "y, mask = Dropout <ratio = 0.3> (x)"),
    (range(9, 11), "y = Scatter <axis = 3> (x, places, updates)"),
    (range(10, 11), "y = Resize(x, shrink)"),
    (range(10, 11), "y = Resize(x, grow)"),
    (range(10, 11), 'y = Resize <mode = "linear"> (x, shrink)'),
    (range(11, 13), "y = Resize(x, nothing, nothing, sizes)"),
    (range(11, 13), f"y = Resize <{TF_MODE}> (x, nothing, grow)"),
    (range(11, 13), f'y = Resize <{TF_MODE}, nearest_mode = "floor"> (x, nothing, grow)'),
    *((range(7, 13), f"y = {op}(x)") for op in ("Softmax", "LogSoftmax", "Hardmax", "Squeeze", "ReduceSum")),
    *((range(7, 13), f"y = {op} <axis = {axis}> (x)") for op in ("Softmax", "Hardmax") for axis in (2, 3)),
    (range(7, 13), "y = ReduceSum <axes = [1], keepdims = 0> (x)"),
    (range(7, 13), "y = Unsqueeze <axes = [0, 3]> (x)"),
    (range(7, 13), "y, rest = Split <axis = 1, split = [1, 2]> (x)"),
    (range(7, 13), "y, rest = Split <axis = 2> (x)"),
    (range(7, 13), "y = PRelu(x, slope)"),
    (range(7, 13), 'y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)'),
    (range(7, 13), "y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (x)"),
    (range(7, 13), "y = LayerNormalization <axis = 1> (x, e, e)"),
]


def one_node(text, opset):
    used = {name: value for name, value in WEIGHTS.items() if f" {name}," in text or f" {name})" in text}
    model = parse(f"g (float[N, 3, 6, 6] x) => (float z) {{ [node] {text}  z = Neg(y) }}", opset=opset, **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(("opsets", "text"), CASES, ids=[text for _, text in CASES])
def test_an_old_operator_keeps_its_result_and_its_names(opsets, text):
    feeds = {"x": np.random.default_rng(5).standard_normal((1, 3, 6, 6)).astype("f4")}
    for opset in {opsets[0], opsets[-1]}:
        source = one_node(text, opset)
        result = prepared(source)
        expected = -Session(ir.from_proto(source), optimize=False).run(feeds)["z"]
        np.testing.assert_allclose(Session(result.model, fetch=["y"]).run(feeds)["y"], expected, atol=1e-5)
        assert result.match_nodes(["node"], "keep_float")
        assert result.model.opset_imports == {"": 13}


@pytest.mark.parametrize("opset", [7, 8])
def test_mxnets_spatial_flag_on_ordinary_batch_normalization(opset):
    result = prepared(one_node("y = BatchNormalization <spatial = 0> (x, c, c, c, c)", opset))
    assert [node.op_type for node in result.model.graph] == ["BatchNormalization", "Neg"]
    c = WEIGHTS["c"].reshape(3, 1, 1)
    given = Session(result.model).run({"x": np.ones((1, 3, 6, 6), "f4")})["z"][0, :, :1, :1]
    np.testing.assert_allclose(-given, (1 - c) / np.sqrt(c + 1e-5) * c + c, rtol=1e-5)
