"""Fused and composite operators come out as their parts. `prepare` itself proves that the outputs stay the same."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph import layers
from tests.support.models import classifier, parse, prepared

COMPOSITE = {"Attention", "RotaryEmbedding", "CastLike", "SimplifiedLayerNormalization"}
ANGLES = np.random.default_rng(0).uniform(0, 3, (6, 4)).astype("f4")
WEIGHTS = {
    "w": (8, 8),
    "b": (8,),
    "s": np.linspace(0.5, 2, 8, dtype="f4"),
    "qkv": (8, 24),
    "bqkv": (24,),
    "kernel": (2, 2, 3, 3),
    "bias": (1, 2, 6, 6),
    "mask": np.tri(6, dtype=bool),
    "cos": np.cos(ANGLES),
    "sin": np.sin(ANGLES),
    "cos2": np.cos(ANGLES[None, :, :2]),
    "sin2": np.sin(ANGLES[None, :, :2]),
    "places": np.array([[3, 1, 0, 2, 5, 4]]),
    "past": (1, 2, 3, 8),
    "narrow": (1, 1, 6, 8),
}
MS = "com.microsoft."


def one_node(text, opset):
    """`x` is [1, 2, 6, 8], `rows` [1, 6, 8] and `table` [6, 8]."""
    used = {name: value for name, value in WEIGHTS.items() if f" {name}," in text or f" {name})" in text}
    model = parse(
        f"""g (float[1, 2, 6, 8] x) => (float z) {{
            first = Constant <value_int = 0> ()
            rows = Gather <axis = 1> (x, first)
            table = Gather(rows, first)
            [node] {text}
            z = Neg(y)
        }}""",
        opset=opset,
        **used,
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def assert_plain(model):
    assert [node.op_type for node in model.graph if node.domain or node.op_type in COMPOSITE] == []
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert all(value.shape.is_static() for node in model.graph for value in node.outputs)


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize(
    "text",
    [
        f'y = {MS}FusedConv <activation = "Clip", activation_params = [0.0, 0.25]> (x, kernel)',
        f'y = {MS}FusedConv <activation = "HardSigmoid", activation_params = [0.3, 0.4]> (x, kernel)',
        f'y = {MS}FusedConv <activation = "LeakyRelu", activation_params = [0.3], pads = [1,1,1,1]> (x, kernel, "", x)',
        f'y = {MS}FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3, transB = 1> (table, w, b)',
        f"y = {MS}FusedMatMul <alpha = 0.5, transB = 1> (x, x)",
        f"y = {MS}FusedMatMul <transA = 1, transBatchA = 1, transBatchB = 1> (x, x)",
        f"y = {MS}Gelu(x)",
        f"y = {MS}BiasGelu(x, b)",
        f"y = {MS}FastGelu(x, b)",
        f"y = {MS}QuickGelu <alpha = 1.0> (x)",
        f"y = {MS}QuickGelu(x)",
        f"y = {MS}SkipLayerNormalization(rows, rows, s, b, b)",
        f'a, "", "", t = {MS}SkipSimplifiedLayerNormalization(rows, rows, s, b)  y = Add(a, t)',
        "y = SimplifiedLayerNormalization(x, s)",
        "y = LayerNormalization(x, s, b)",
        f'y = {MS}Attention <num_heads = 2> (rows, qkv, bqkv, "", "", bias)',
        f"y = {MS}MultiHeadAttention <num_heads = 2, scale = 0.7> (rows, rows, rows, bqkv)",
    ],
)
def test_the_runtimes_fused_operators_are_taken_apart(text, opset):
    result = prepared(one_node(text, opset))
    assert_plain(result.model)
    assert "node" in result.match_nodes(["node"], "keep_float")


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (23, "y = Attention(x, x, x)"),
        (23, "y = Attention <is_causal = 1, scale = 2.0> (x, narrow, narrow)"),
        (23, "y = Attention <softcap = 0.5> (x, x, x, bias)"),
        (24, "y = Attention <q_num_heads = 2, kv_num_heads = 2> (rows, rows, rows, mask)"),
        (23, 'a, k, v = Attention(x, x, x, "", past, past)  y = Concat <axis = 2> (a, k, v)'),
        (23, 'a, "", "", map = Attention <qk_matmul_output_mode = 3> (x, x, x)  y = MatMul(map, a)'),
        (23, "y = RotaryEmbedding(x, cos, sin, places)"),
        (23, "y = RotaryEmbedding <interleaved = 1, rotary_embedding_dim = 4> (x, cos2, sin2)"),
        (23, "y = RotaryEmbedding <num_heads = 2> (rows, cos2, sin2)"),
        (23, "half = Constant <value_int = 2> ()  k = CastLike(half, x)  y = Mul(x, k)"),
    ],
)
def test_the_standards_composite_operators_are_written_out(opset, text):
    assert_plain(prepared(one_node(text, opset)).model)


def test_the_layer_normalization_of_keras_stores_nothing_for_each_pixel():
    text = """g (float[1, 600, 8, 1] x) => (float[1, 600, 8, 1] y) {
        mean = ReduceMean <axes = [0, 2, 3], keepdims = 0> (x)
        variance = ReduceSumSquare <axes = [0, 2, 3], keepdims = 0> (x)
        ones = Expand(one, pixels)
        zeros = Expand(zero, pixels)
        y = BatchNormalization <epsilon = 0.001> (x, ones, zeros, mean, variance)
    }"""
    model = prepared(parse(text, one=np.float32(1), zero=np.float32(0), pixels=np.array([600]))).model
    assert "BatchNormalization" not in {node.op_type for node in model.graph}
    assert max(value.const_value.size for value in model.graph.initializers.values()) < 9


def saved_by_the_optimizer(model, folder, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "optimized.onnx")


@pytest.mark.parametrize("opset", [11, 17])
def test_a_model_that_the_optimizer_saved_has_all_the_layers_of_the_plain_one(tmp_path, opset):
    plain = classifier(opset=opset)
    optimized = saved_by_the_optimizer(plain, tmp_path, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
    assert "FusedConv" in {node.op_type for node in optimized.graph.node}
    found, expected = (layers.layers(prepared(each).model.graph) for each in (optimized, plain))
    assert list(map(layers.multiplications, found)) == list(map(layers.multiplications, expected))


def test_a_fused_layer_that_cannot_be_taken_apart_is_refused_by_name():
    source = one_node(f"y = {MS}Attention <num_heads = 2, unidirectional = 1> (rows, qkv, bqkv)", 17)
    with pytest.raises(UserError, match=r"com.microsoft::Attention \(node 'node'\).*before ONNX Runtime's optimizer"):
        prepared(source)


def test_a_model_laid_out_for_one_cpu_is_refused_by_name():
    source = classifier()
    source.graph.node[0].domain = "com.microsoft.nchwc"
    with pytest.raises(UserError, match=r"one kind of CPU.*nchwc::Conv \(node 'conv1'\)"):
        prepared(source)


@pytest.mark.parametrize(("opset", "version"), [(9, 7), (13, 7), (17, 8), (18, 8), (20, 9), (21, 10)])
def test_the_ir_version_is_the_lowest_that_fits(opset, version):
    source = classifier(opset=opset)
    source.ir_version = 10
    assert prepared(source).model.ir_version == version
