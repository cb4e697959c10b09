import numpy as np
import onnx
import pytest

from stages.lib.convert.reference import cut_model
from stages.lib.declare.target import Cut
from tests.support.models import classifier, parse, prepared
from tests.support.zoo import MODELS, model_path

AUTO = Cut(inputs="auto", outputs="auto")


def ints(*values):
    return np.array(values, np.int64)


def test_a_decoder_with_a_fixed_convolution_goes_to_the_tail():
    source = parse(
        """g (float[1, 3, 8, 8] x) => (float[1, 7, 64] y) {
            stem = Conv(x, w0)  features = Relu(stem)  box = Conv(features, w1)  class = Conv(features, w2)
            bins = Reshape(box, by_bin)  turned = Transpose <perm = [0, 2, 1, 3]> (bins)
            p = Softmax <axis = 1> (turned)
            expected = Conv(p, steps)  sides = Reshape(expected, by_side)
            flat = Reshape(class, by_class)  scores = Sigmoid(flat)
            y = Concat <axis = 1> (sides, scores)
        }""",
        **{"w0": (8, 3, 1, 1), "w1": (64, 8, 1, 1), "w2": (3, 8, 1, 1)},
        **{"by_bin": ints(1, 4, 16, 64), "by_side": ints(1, 4, 64), "by_class": ints(1, 3, 64)},
        steps=np.arange(16, dtype="f4").reshape(1, 16, 1, 1),
    )
    assert cut_model(prepared(source), AUTO).outputs == ["box", "class"]


def test_maps_joined_at_two_scales_are_decoding():
    source = parse(
        """g (float[1, 3, 8, 8] x) => (float[1, 8, 8, 8] y) {
            map = Conv(x, w)  s = Sigmoid(map)  k = Constant <value_float = 640.0> ()  pixels = Mul(s, k)
            y = Concat <axis = 1> (pixels, s)
        }""",
        w=(4, 3, 1, 1),
    )
    assert cut_model(prepared(source), AUTO).outputs == ["map"]


@pytest.mark.parametrize(
    ("ending", "shape"),
    [
        ("p = GlobalAveragePool(map)  f = Flatten(p)  y = Softmax(f)", "1, 12"),
        ("big = DepthToSpace <blocksize = 2> (map)  y = Tanh(big)", "1, 3, 16, 16"),
        ("y = Softmax <axis = 1> (map)", "1, 12, 8, 8"),
    ],
    ids=["classifier", "upscaler", "segmenter"],
)
def test_a_model_that_decodes_nothing_is_left_whole(ending, shape, capsys):
    source = parse(f"g (float[1, 3, 8, 8] x) => (float[{shape}] y) {{ map = Conv(x, w)  {ending} }}", w=(12, 3, 1, 1))
    assert cut_model(prepared(source), AUTO).describe()["tail_nodes"] == 0
    assert "the graph does no decoding" in capsys.readouterr().err


def test_preprocessing_in_the_graph_goes_to_the_head():
    source = parse(
        """g (uint8[1, 8, 8, 3] x) => (float[1, 4, 8, 8] y) {
            f = Cast <to = 1> (x)  t = Transpose <perm = [0, 3, 1, 2]> (f)  bgr = Gather <axis = 1> (t, order)
            centred = Sub(bgr, mean)  normal = Div(centred, std)  y = Conv(normal, w)
        }""",
        **{"order": ints(2, 1, 0), "mean": (3, 1, 1), "std": np.float32(58), "w": (4, 3, 1, 1)},
    )
    assert cut_model(prepared(source), AUTO).inputs == ["normal"]
    assert cut_model(prepared(classifier()), AUTO).inputs == ["image"]


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("yolov5n_320", [f"/model.24/m.{index}/Conv_output_0" for index in range(3)]),
        ("deimv2_atto_opset18", ["/model/decoder/Gather_7_output_0", "/model/decoder/Gather_8_output_0"]),
        ("deimv2_atto_opset18_raw", ["logits", "pred_boxes"]),
        ("yolov5n_raw_416", ["p3", "p4", "p5"]),
        ("efficientnet_lite0_224", ["logits"]),
        ("espcn_x3_224", ["output"]),
    ],
)
def test_real_models_are_cut_where_decoding_begins_whatever_their_nodes_are_called(name, outputs):
    source = onnx.load(model_path(name))
    for node in source.graph.node:
        node.name = ""
    assert cut_model(prepared(source, inputs=MODELS[name].get("inputs", {})), AUTO).outputs == outputs
