"""The ways in which quantizing goes wrong for people, each on a tiny model and through the real stages."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.lib.graph.runtime import Session
from tests.quantize.building import artifact, build_targets, kernels, precisions, sqnr_db
from tests.quantize.networks import Net
from tests.support.models import classifier, parse

pytestmark = pytest.mark.pipeline

BOTH = {"auto": {}, "listed": {"keep_float": [], "reduce_range": True}}
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.uniform(-1, 1, (4, 2, 16)).astype("f4")
IMAGES = RANDOM.uniform(0, 1, (4, 1, 3, 16, 16)).astype("f4")


def closeness(project, name, samples, input_name="x"):
    source = project.root / "build/models/m/graph/model.onnx"
    return sqnr_db(source, artifact(project, name), [{input_name: sample} for sample in samples])


def ops(project, name):
    return [node.op_type for node in io.load(artifact(project, name)).graph.all_nodes()]


def stack():
    net, x = Net([1, 3, 16, 16]), "x"
    for inputs in (3, 8, 8):
        x = net.Relu(net.conv(x, inputs, 8, 3))
    return net.model(x)


def two_gemms():
    text = "g (float[2, 16] x) => (float[2, 16] y) { [first] a = Gemm(x, w, b) [second] y = Gemm(a, v, b) }"
    return parse(text, w=(16, 16), v=(16, 16), b=(16,))


@pytest.mark.parametrize("keep_float", ["auto", []])
def test_every_setting_reaches_the_file(project, keep_float):
    changes = {
        "plain": {},
        "signed": {"activations": "int8"},
        "unsigned": {"weights": "uint8"},
        "operators": {"format": "qoperator"},
        "whole": {"per_channel": False},
    }
    base = {"keep_float": keep_float, "reduce_range": True}
    build_targets(project, stack(), IMAGES, **{name: base | change for name, change in changes.items()})
    for name in changes:
        graph = io.load(artifact(project, name)).graph
        assert closeness(project, name, IMAGES) > 22
        assert ("QLinearConv" in ops(project, name)) == (name == "operators")
        quantizer = next(node for node in graph if node.op_type == "QuantizeLinear")
        assert quantizer.inputs[2].const_value.numpy().dtype == ("int8" if name == "signed" else "uint8")
        arrays = [value.const_value.numpy() for value in graph.initializers.values()]
        weights = next(array for array in arrays if array.ndim == 4)
        assert weights.dtype == ("uint8" if name == "unsigned" else "int8") and np.ptp(weights.astype(int)) <= 128
        scales = (value for node in graph if "Linear" in node.op_type for value in node.inputs if value.const_value)
        by_channel = any(value.dtype == ir.DataType.FLOAT and value.shape == (8,) for value in scales)
        assert by_channel == (name != "whole")


def test_each_method_gives_its_own_ranges_on_data_with_outliers(project):
    samples = RANDOM.standard_t(3, (2, 1, 1, 256, 256))
    net, methods = Net([1, 1, 256, 256]), ("minmax", "percentile", "entropy", "mse")
    targets = {method: {"method": method, "keep_float": []} for method in methods}
    build_targets(project, net.model(net.conv("x", 1, 1)), samples, **targets)
    assert len({artifact(project, method).read_bytes() for method in methods}) == len(methods)


@pytest.mark.parametrize("keep_float", [["Conv_2"], ["auto", "*_2"]])
def test_a_kept_layer_runs_in_float_though_the_runtime_would_quantize_it(project, tmp_path, keep_float):
    build_targets(project, stack(), IMAGES, t={"keep_float": keep_float})
    assert list(precisions(project, "t").values()) == ["int8", "float", "int8"]
    assert kernels(io.load(artifact(project, "t")), tmp_path).count("QLinearConv") == 2


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"keep_float": ["Conv2"]}, "'Conv2' matches no node. Did you mean 'Conv_2'"),
        ({"keep_float": [""]}, "matches no node"),
        ({"keep_float": ["*"]}, "nothing was quantized.*listed in keep_float"),
        ({"keep_float": ["auto", "*"]}, "nothing was quantized.*listed in keep_float"),
        ({"op_types": ["conv"]}, "no operator 'conv'. Did you mean 'Conv'"),
        ({"op_types": ["Gemm"]}, "nothing was quantized.*not in op_types"),
    ],
)
def test_a_selection_that_does_nothing_is_an_error(project, target, message):
    with pytest.raises(UserError, match=message):
        build_targets(project, stack(), IMAGES, t=target)
    assert not artifact(project, "t").exists()


def test_op_types_hold_with_unnamed_nodes_and_an_attention_softmax(project):
    text = "g (float[2, 16] x) => (float[2, 16] y) { a = MatMul(x, w) b = Softmax(a) c = MatMul(b, v) y = Sigmoid(c) }"
    targets = {name: target | {"op_types": ["MatMul"]} for name, target in BOTH.items()}
    build_targets(project, parse(text, w=(16, 16), v=(16, 16)), ROWS, **targets)
    for name in BOTH:
        assert list(precisions(project, name).values()) == ["int8", "int8"]
        assert ops(project, name)[-1] == "Sigmoid" and closeness(project, name, ROWS) > 35


def test_dynamic_mode_honours_a_gemms_name(project):
    build_targets(project, two_gemms(), ROWS, t={"mode": "dynamic", "keep_float": ["first"], "reduce_range": True})
    assert precisions(project, "t") == {"first": "float", "second": "int8"}
    assert ops(project, "t").count("MatMulInteger") == 1 and closeness(project, "t", ROWS) > 28


def test_dynamic_convs_load_and_are_warned_of(project, capsys):
    build_targets(project, stack(), IMAGES, t={"mode": "dynamic"})
    assert ops(project, "t").count("ConvInteger") == 3
    printed = capsys.readouterr().err
    assert "usually run slower than float" in printed and "`weights: uint8`" in printed


def test_a_dynamic_model_is_scored_at_one_recorded_batch(project):
    model = parse("g (float[N, 16] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=(16, 16))
    samples = [ROWS[0, :1], 100 * ROWS[0, 1:]]
    build_targets(project, model, samples, t={"mode": "dynamic", "reduce_range": True})
    project.run_stages("evaluate@t")
    assert project.read_json("build/models/m/graph/interface.json")["batch"] == 1
    assert project.metrics("t")["sqnr_db"] == pytest.approx(closeness(project, "t", samples), abs=0.01)


def test_signed_qoperator_is_warned_of_before_any_work(project, capsys):
    project.add_images("data/images", 2)
    model = {"onnx": project.add_model("data/m.onnx", classifier()), "images": "data/images"}
    target = {"model": "m", "format": "qoperator", "activations": "int8"}
    project.write_params({"models": {"m": model}, "quantize": {"t": target}})
    project.run_stages()
    assert "slow on x86" in capsys.readouterr().err


def test_weights_shared_by_branches_of_far_different_ranges_and_equal_node_names(project):
    text = """g (float[1, 3, 16, 16] x) => (float[1, 8, 14, 14] y, float[1, 8, 14, 14] z) {
        [twin] y = Conv(x, w, b) large = Mul(x, hundred) [twin] z = Conv(large, w, b) }"""
    build_targets(project, parse(text, w=(8, 3, 3, 3), b=(8,), hundred=np.float32(100)), IMAGES, **BOTH)
    for name in BOTH:
        assert list(precisions(project, name).values()) == ["int8", "int8"]
        assert closeness(project, name, IMAGES) > 32


@pytest.mark.parametrize("source", ["opset 11", "fp16", "batch 4"])
def test_old_half_precision_and_batched_sources(project, source):
    kind, batch = "float16" if source == "fp16" else "float", 4 if source == "batch 4" else 1
    text = f"g ({kind}[{batch}, 3, 16, 16] x) => ({kind}[{batch}, 8, 14, 14] y) {{ y = Conv(x, w) }}"
    weights = RANDOM.normal(size=(8, 3, 3, 3)).astype("f2" if source == "fp16" else "f4")
    build_targets(project, parse(text, opset=11 if source == "opset 11" else 17, w=weights), **BOTH)
    for name in BOTH:
        onnx.checker.check_model(artifact(project, name), full_check=True)
        project.run_stages(f"evaluate@{name}")
        assert project.metrics(name)["sqnr_db"] > 30


def test_a_uint8_nhwc_image_with_a_second_input(project):
    text = """g (uint8[1, 16, 16, 3] x, float[1] gain) => (float[1, 8, 14, 14] y) {
        a = Cast <to = 1> (x) b = Transpose <perm = [0, 3, 1, 2]> (a) c = Mul(b, gain) y = Conv(c, w) }"""
    build_targets(project, parse(text, w=(8, 3, 3, 3)), settings={"inputs": {"gain": [0.01]}}, **BOTH)
    for name in BOTH:
        project.run_stages(f"evaluate@{name}")
        assert project.metrics(name)["sqnr_db"] > 30


def test_a_shape_that_depends_on_the_data(project):
    text = """g (float[2, 16] x) => (float[?, 16] y) {
        a = MatMul(x, w) rows = Reshape(a, shape) first = Gather <axis = 1> (rows, index) keep = Greater(first, zero)
        some = Compress <axis = 0> (rows, keep) y = MatMul(some, v) }"""
    constants = {"shape": np.array([8, 4]), "index": np.array(0), "zero": np.float32(0)}
    samples = [*ROWS, np.zeros((2, 16))]
    build_targets(project, parse(text, w=(16, 16), v=(4, 16), **constants), samples, **BOTH)
    for name in BOTH:
        assert list(precisions(project, name).values()) == ["int8", "int8"]


BRANCHES = """g (float[2, 16] x) => (float[2, 16] y) {{
    {before} total = ReduceSum <keepdims = 0> (x) positive = Greater(total, zero)
    y = If(positive) <then_branch = t () => (float[2, 16] p) {{ [then] p = MatMul(a, w) }},
                      else_branch = e () => (float[2, 16] q) {{ [else] q = MatMul(x, w) }}> }}"""


def test_layers_inside_if_are_reported_and_dynamic_mode_reaches_them(project, capsys):
    model = parse(BRANCHES.format(before="[outer] a = MatMul(x, w)"), w=(16, 16), zero=np.float32(0))
    build_targets(project, model, ROWS, **BOTH, dynamic={"mode": "dynamic", "reduce_range": True})
    for name in BOTH:
        assert precisions(project, name) == {"outer": "int8", "then": "float", "else": "float"}
        assert closeness(project, name, ROWS) > 30
    assert set(precisions(project, "dynamic").values()) == {"int8"}
    assert "layers inside If or Loop stay float" in capsys.readouterr().err


def test_it_is_an_error_if_every_layer_is_inside_if(project):
    model = parse(BRANCHES.format(before="a = Neg(x)"), w=(16, 16), zero=np.float32(0))
    with pytest.raises(UserError, match=r"nothing was quantized.*`mode: dynamic` reaches into If"):
        build_targets(project, model, ROWS, t={})


@pytest.mark.parametrize("name", BOTH)
def test_an_infinite_range_names_the_tensor_and_the_sample(project, name):
    text = "g (float[1, 3, 16, 16] x) => (float[1, 8, 14, 14] y) { logarithm = Log(x) y = Conv(logarithm, w) }"
    with pytest.raises(UserError, match=r"'logarithm' holds NaN or infinity for data/samples/1\.npy"):
        build_targets(project, parse(text, w=(8, 3, 3, 3)), [IMAGES[0] + 1, 0 * IMAGES[0]], t=BOTH[name])


def test_an_infinite_mask_that_stays_float_is_no_error(project):
    text = (
        "g (float[2, 16] x) => (float[2, 16] y) { a = MatMul(x, w) b = Add(a, mask) c = Softmax(b) y = MatMul(c, w) }"
    )
    mask = np.array([-np.inf] * 4 + [0] * 12, "f4")
    build_targets(project, parse(text, w=(16, 16), mask=mask), ROWS, t={})
    assert closeness(project, "t", ROWS) > 28


def test_fp16_keeps_in_float_what_would_overflow(project):
    text = """g (float[2, 16] x) => (float[2, 1] y) {
        a = MatMul(x, w) [square] b = Mul(a, a) [mean] c = ReduceMean <axes = [1]> (b) y = Sqrt(c) }"""
    samples = 300 + ROWS
    build_targets(project, parse(text, w=np.eye(16, dtype="f4")), samples, t={"mode": "fp16"})
    assert closeness(project, "t", samples.astype("f4")) > 50
    assert (
        "square" in project.read_json("artifacts/t/layers.json")["other_float_nodes"]["its values would overflow fp16"]
    )
    weights = io.load(artifact(project, "t")).graph.initializers["w"]
    assert weights.const_value.numpy().dtype == "f2"


def test_external_data_does_not_grow_from_build_to_build(project, monkeypatch):
    monkeypatch.setattr(io, "MAX_EMBEDDED_BYTES", 1000)
    sizes = []
    for _ in range(2):
        build_targets(project, stack(), IMAGES, **BOTH)
        sizes.append([io.size_bytes(artifact(project, name)) for name in BOTH])
    assert sizes[0] == sizes[1]
    for name in BOTH:
        assert [file.name for file in io.external_files(artifact(project, name))] == ["model.onnx.data"]
        assert closeness(project, name, IMAGES) > 22


def test_from_takes_a_file_as_it_is(project):
    build_targets(project, stack(), IMAGES, t={})
    project.link("data/old.onnx", artifact(project, "t"))
    build_targets(project, stack(), IMAGES, old={"from": "data/old.onnx"})
    assert artifact(project, "old").read_bytes() == (project.root / "data/old.onnx").read_bytes()


def test_from_refuses_a_file_with_other_inputs(project):
    project.add_model("data/other.onnx", classifier())
    with pytest.raises(UserError, match="has no input 'image', only 'x'"):
        build_targets(project, stack(), IMAGES, t={"from": "data/other.onnx"})


def test_a_cut_quantizes_the_body_and_ships_a_float_tail(project):
    build_targets(project, classifier(), t={"cut": {"outputs": ["relu2"]}})
    assert precisions(project, "t") == {"conv1": "int8", "conv2": "int8"}
    assert Session(artifact(project, "t").with_name("tail.onnx")).outputs == ["logits"]
    project.run_stages("evaluate@t")
    assert project.metrics("t")["sqnr_db"] > 30
