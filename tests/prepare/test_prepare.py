import numpy as np
import onnx
import onnx_ir as ir
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph.interface import probe_feeds
from stages.lib.graph.runtime import Session
from stages.prepare import composite
from stages.prepare.canonical import NEWEST_OPSET
from tests.support.models import classifier, parse, prepared


def ops(model):
    return [node.op_type for node in model.graph]


def test_open_sizes_are_fixed_and_shape_arithmetic_is_folded():
    source = parse(
        """g (float[N, 3, H, W] x) => (float[N, K] y) {
            [shape] s = Shape <end = 1> (x)
            rest = Constant <value_ints = [-1]> ()
            target = Concat <axis = 0> (s, rest)
            [reshape] y = Reshape(x, target)
        }"""
    )
    result = prepared(source, size=[4, 6])
    assert ops(result.model) == ["Reshape"]
    assert result.interface["outputs"] == [{"name": "y", "dtype": "float32", "shape": [1, 72]}]
    assert result.match_nodes(["shape", "resh*"], "keep_float") == {"reshape"}


def test_a_shape_that_depends_on_the_data_is_not_folded():
    source = parse("g (float[1, 8] x) => (int64[2] y) { r = Round(x)  found = NonZero(r)  y = Shape(found) }")
    session = Session(prepared(source).model)
    assert session.run({"x": np.ones((1, 8), "f4")})["y"].tolist() == [2, 8]
    assert session.run({"x": np.zeros((1, 8), "f4")})["y"].tolist() == [2, 0]


def test_an_if_on_a_shape_becomes_its_branch():
    source = parse(
        """g (float[N, 4] x) => (float[N, 4] y) {
            n = Size(x)  four = Constant <value_int = 4> ()  one_row = Equal(n, four)
            y = If(one_row) <
                then_branch = t () => (float[N, 4] a) { k = Constant <value_float = 2.0> ()  a = Mul(x, k) },
                else_branch = e () => (float[N, 4] b) { b = Neg(x) }>
        }"""
    )
    assert ops(prepared(source).model) == ["Mul", "Identity"]


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 17, 21, NEWEST_OPSET])
def test_every_opset_from_7_comes_out_at_13_or_later_with_its_names(opset):
    result = prepared(classifier(opset=opset))
    assert result.model.opset_imports[""] == max(opset, 13)
    assert [node.name for node in result.model.graph] == ["conv1", "relu1", "conv2", "relu2", "pool", "flatten", "fc"]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, 'Upsample <mode = "MODE", scales = [1.0, 1.0, 3.0, 3.0]> (x)'),
        (9, 'Upsample <mode = "MODE"> (x, scales)'),
        (10, 'Resize <mode = "MODE"> (x, scales)'),
    ],
)
def test_old_resizing_samples_as_it_did(opset, node, mode):
    node = node.replace("MODE", mode)
    text = f"g (float[1, 3, 4, 4] x) => (float[1, 3, 12, 12] y) {{ [up] big = {node}  y = Neg(big) }}"
    source = parse(text, opset=opset, scales=np.array([1, 1, 3, 3], "f4"))
    result = prepared(source)
    feeds = probe_feeds(result.interface, 7)
    expected = Session(ir.from_proto(source)).run(feeds)["y"]
    np.testing.assert_allclose(-Session(result.model, fetch=["big"]).run(feeds)["big"], expected, atol=1e-6)
    assert result.match_nodes(["up"], "keep_float") == {"up"}


def test_unnamed_and_duplicate_nodes_get_unique_names_and_the_shared_name_means_all():
    source = parse("g (float[1, 4] x) => (float[1, 4] y) { [same] a = Neg(x)  [same] b = Abs(a)  y = Relu(b) }")
    result = prepared(source)
    assert [node.name for node in result.model.graph] == ["same", "same_1", "Relu_2"]
    assert result.match_nodes(["same"], "keep_float") == {"same", "same_1"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("cnv1", "Did you mean 'conv1'"), ("", "matches no node"), ("logits", "the node that computes it is 'fc'")],
)
def test_a_pattern_that_matches_nothing_is_an_error(pattern, expected):
    with pytest.raises(UserError, match=expected):
        prepared(classifier()).match_nodes([pattern], "keep_float")


def test_weights_listed_as_inputs_are_weights():
    source = classifier(opset=8)
    source.ir_version = 3
    source.graph.input.extend(onnx.helper.make_tensor_value_info(w.name, 1, w.dims) for w in source.graph.initializer)
    assert [spec["name"] for spec in prepared(source).interface["inputs"]] == ["image"]


def test_a_float16_source_is_widened_and_says_so(capsys):
    weights = np.random.default_rng(0).standard_normal((4, 3, 3, 3)).astype("f2")
    result = prepared(parse("g (float16[1, 3, 8, 8] x) => (float16[1, 4, 6, 6] y) { y = Conv(x, w) }", w=weights))
    assert result.interface["image"]["dtype"] == result.interface["outputs"][0]["dtype"] == "float32"
    np.testing.assert_array_equal(result.model.graph.initializers["w"].const_value.numpy(), weights.astype("f4"))
    assert "widened to float32" in capsys.readouterr().err


def test_tensors_after_one_of_the_runtimes_own_operators_get_a_type():
    result = prepared(parse("g (float[1, 4] x) => (float[1, 4] y) { a = com.microsoft.Trilu(x)  y = Neg(a) }"))
    between = result.model.graph[0].outputs[0]
    assert (between.dtype, between.shape) == (ir.DataType.FLOAT, ir.Shape([1, 4]))


def test_exporters_stack_traces_are_dropped():
    source = classifier()
    source.graph.node[0].doc_string = "/home/someone/net.py(12): forward"
    source.graph.node[1].metadata_props.add(key="stack_trace", value="/home/someone/net.py")
    assert b"someone" not in ir.to_proto(prepared(source).model).SerializeToString()


@pytest.mark.parametrize(
    ("declared", "settings", "layout", "shape"),
    [
        ("float[N, 3, 8, 8]", {}, "nchw", [1, 3, 8, 8]),
        ("uint8[4, 8, 6, 3]", {}, "nhwc", [4, 8, 6, 3]),
        ("float[3, H, W]", {"size": [5, 7]}, "chw", [3, 5, 7]),
        ("float[N, C, 8, 8]", {"channels": 1}, "nchw", [1, 1, 8, 8]),
        ("float[N, 6, H, W]", {"size": [5, 7]}, "nchw", [1, 6, 5, 7]),
        ("float[1, 3, 8, 3]", {"layout": "nhwc"}, "nhwc", [1, 3, 8, 3]),
        ("float[N, 20]", {}, None, [1, 20]),
    ],
)
def test_layout_and_batch_are_read_off_the_graph(declared, settings, layout, shape):
    interface = prepared(parse(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"), **settings).interface
    assert (interface["image"] and interface["image"]["layout"], interface["inputs"][0]["shape"]) == (layout, shape)


TWO_INPUTS = "g (float[N, 3, 8, 8] x, int64[N, 2] w) => (float[N, 3, 8, 8] y, int64[N, 2] z) { y = Neg(x)  z = Neg(w) }"


@pytest.mark.parametrize(("given", "value"), [([[3, 4]], [[3, 4]]), ([3, 4], [[3, 4]]), (5, [[5, 5]])])
def test_a_constant_input_takes_the_inputs_shape(given, value):
    assert prepared(parse(TWO_INPUTS), inputs={"w": given}).interface["inputs"][1]["value"] == value


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("g (float[1, 3, H, W] x) => (float[1, 3, H, W] y) { y = Neg(x) }", {}, "Set `preprocess.size"),
        ("g (float[1, 3, 8, 3] x) => (float[1, 3, 8, 3] y) { y = Neg(x) }", {}, "could be nchw or nhwc"),
        (TWO_INPUTS, {"inputs": {"ww": 1}}, "Did you mean 'w'"),
        (TWO_INPUTS, {"inputs": {"w": [1, 2, 3]}}, "does not fit the int64 input 'w'"),
        (TWO_INPUTS, {"inputs": {"w": 0.5}}, "does not fit the int64 input 'w'"),
        ("g (float[1, 4] x) => (float[1, 4] y) { [mine] y = custom.Op(x) }", {}, r"custom::Op \(node 'mine'\)"),
        ("g (float[1] x) => (uint8[1] y) { y = QuantizeLinear(x, x) }", {}, "computes the scale 'x'.*`from`"),
        ("g (float[1, 4] x) => (float[1, 4] y) { y = Add(x, nowhere) }", {}, "cannot load.*nowhere"),
        ("g (float[1, 4] x) => (float[1, 4] y) { a = Add(x, y)  y = Neg(a) }", {}, "cycle"),
    ],
)
def test_a_model_that_cannot_be_prepared_says_why(text, settings, expected):
    with pytest.raises(UserError, match=expected):
        prepared(parse(text), **settings)


def test_an_ir_version_from_the_future_is_named():
    source = classifier()
    source.ir_version = 99
    with pytest.raises(UserError, match="IR version 99"):
        prepared(source)


def test_the_proof_names_the_rule_that_changed_a_result(monkeypatch):
    monkeypatch.setitem(composite.RULES, ("", "Relu"), lambda node, build: build("Abs", node.inputs[0]))
    with pytest.raises(
        UserError, match=r"something else than the source.*'logits'.*the rule for the Relu node 'relu1'"
    ):
        prepared(classifier())
