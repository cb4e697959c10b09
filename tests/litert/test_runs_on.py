"""`runs_on`, with the real GPU accelerator over software Vulkan, and the real TFLite Micro."""

import subprocess

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.targets.litert import convert
from stages.targets.litert.axes import BROADCASTING, full_rank_constants
from stages.targets.litert.micro import narrow_joins
from stages.targets.litert.operators import _without_leading_ones
from tests.convert.test_wrapping import YOLOV5, built
from tests.export.building import exported, manifest
from tests.hailo import graphs
from tests.litert.building import converted, passes_its_proof, sqnr_db
from tests.litert.test_int8 import gelu
from tests.quantize.networks import Net
from tests.support.models import classifier, parse
from tests.support.zoo import MODELS, add_zoo_model

pytestmark = pytest.mark.pipeline

GPU, MICRO = {"runs_on": ["gpu"]}, {"runs_on": ["micro"]}


def litert(project, model, keys, **settings):
    return built(project, model, {"a": ("litert", keys)}, **settings)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_decoder_with_five_axes_is_on_the_gpu(project, precision):
    """In an int8 file, the CPU widens the weights of the float layers."""
    litert(project, graphs.yolov5(), GPU | {"precision": precision}, task=YOLOV5)
    left = project.read_json("artifacts/a/provenance.json")["gpu"]["cpu_operators"]
    assert {each.split()[0] for each in left} <= ({"DEQUANTIZE"} if precision == "int8" else set())
    assert project.metrics("a")["gpu_share"] >= (95 if left else 100)


@pytest.mark.zoo
@pytest.mark.slow
def test_the_default_yolov5n_is_right_on_the_gpu(project):
    """One of its heads is a float dense layer whose weights are stored in 8 bits."""
    litert(project, add_zoo_model(project, "yolov5n_320", samples=64, holdout_samples=4), GPU)
    assert project.metrics("a")["gpu_share"] > 80


def test_operators_that_stay_on_the_cpu_are_named(project):
    litert(project, graphs.yolov5(), GPU | {"precision": "fp16", "nms": {}}, task=YOLOV5)
    assert 90 < project.metrics("a")["gpu_share"] < 100
    assert "TFLite_Detection_PostProcess" in project.metrics("a")["gpu_warning"]


def short_constants(program):
    for operator in (each for each in program.operators if each.code in BROADCASTING):
        operator.inputs = [*map(_without_leading_ones, operator.inputs)]
    return program


@pytest.mark.zoo
@pytest.mark.accuracy
def test_other_answers_on_the_gpu_stop_the_build(project, monkeypatch):
    passes = [short_constants if each is full_rank_constants else each for each in convert.FINISHING]
    monkeypatch.setattr(convert, "FINISHING", passes)
    model = add_zoo_model(project, "deimv2_atto_opset18_raw", samples=1, holdout_samples=1, labels=None)
    with pytest.raises(UserError, match=r"on the GPU in 32 bits computes something else than the CPU: its output"):
        litert(project, model, GPU | {"precision": "fp32"})


def test_an_overflow_of_the_gpus_16_bits_is_an_error_with_the_way_past_it(project):
    text = "g (float[1, 3, 8, 8] image) => (float[1, 3, 8, 8] y) { a = Mul(image, k) b = Mul(a, a) y = Sqrt(b) }"
    model = parse(text, k=np.float32(5000))
    with pytest.raises(UserError, match=r"on the GPU in 16 bits computes something else .* `precision: fp32`"):
        litert(project, model, GPU | {"precision": "fp16"})
    assert litert(project, model, GPU | {"precision": "fp32"}).metrics("a")["gpu_share"] == 100


def test_an_int8_file_that_needs_32_bits_is_not_blamed_on_an_operator(project):
    text = """g (float[1, 3, 8, 8] image) => (float[1, 16, 8, 8] y) {
        a = Conv(image, w) b = Relu(a) c = Conv(b, v) d = Mul(c, k) e = Mul(d, d) y = Sqrt(e) }"""
    model = parse(text, w=(16, 3, 1, 1), v=(16, 16, 1, 1), k=np.float32(50000))
    with pytest.raises(UserError, match=r"on the GPU in 16 bits computes something else .* `precision: fp32`"):
        litert(project, model, GPU)


IN_CI = ("deimv2_atto_opset18_raw", "nanodet_m_320")


@pytest.mark.zoo
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.accuracy if name in IN_CI else pytest.mark.slow)
        for name in MODELS
        if name != "resnet18"
    ],
)
def test_a_real_models_fp16_file_is_right_on_the_gpu(project, name):
    model = add_zoo_model(project, name, samples=1, holdout_samples=1, labels=None)
    litert(project, model, GPU | {"precision": "fp16"}, score=False)
    share = project.read_json("artifacts/a/provenance.json")["gpu"]["metrics"]["gpu_share"]
    assert share == 100 or (name.startswith("deim") and share > 22)


def tiled(net, x):
    return net.Tile(x, [1, 2, 3, 1]), 8


def widely_joined(net, x):
    return net.Concat(*(net.Add(x, 0.1 * index + 0.1) for index in range(23)), axis=1), 92


def lone_clip(net, x):
    return net.Clip(net.MaxPool(x, kernel_shape=[2, 2]), -1.0, 1.0), 4


@pytest.mark.parametrize("middle", [tiled, widely_joined, lone_clip, lambda net, x: (gelu(net, x), 4)])
def test_integer_only_writes_what_micro_runs(middle):
    net = Net([1, 3, 8, 8])
    result = converted(net.model(net.conv(*middle(net, net.conv("x", 3, 4)), 4)), "integer_only")
    for runtime in ("xnnpack", "2.14", "micro"):
        assert passes_its_proof(result, runtime) and sqnr_db(result, runtime) > 25


def test_what_micro_refuses_is_named(project, monkeypatch):
    monkeypatch.setattr(convert, "FOR_MICRO", [each for each in convert.FOR_MICRO if each is not narrow_joins])
    net = Net([1, 3, 8, 8])
    model = net.model(net.conv(*widely_joined(net, net.conv("x", 3, 4)), 4))
    with pytest.raises(
        UserError, match=r"TFLite Micro cannot run the CONCATENATION of 'Concat_\d+': .*Nothing was built"
    ):
        litert(project, model, MICRO)


def test_an_operator_that_micro_lacks_is_refused_also_where_vela_leaves_it_to_the_cpu(project, monkeypatch):
    nodes = "a = Conv(x, w) b = ArgMax <axis = 1> (a) [any] y = Sign(b)"
    model = parse(f"g (float[1, 3, 8, 8] x) => (int64[1, 1, 8, 8] y) {{ {nodes} }}", w=(4, 3, 1, 1))
    with pytest.raises(UserError, match=r"Sign \(TFLite Micro has no SIGN\): any"):
        litert(project, model, {"integer_only": True})
    monkeypatch.setattr(convert, "LACKING", ())
    with pytest.raises(UserError, match=r"TFLite Micro cannot run the SIGN of 'any'"):
        litert(project, model, {"npu": "ethos-u55-128"})


FIRMWARE = r"""
#include <cstdint>
#include <cstdio>
#include "model_data.h"
#define METHOD(name) int Add##name() { return std::fprintf(stderr, #name " ") < 0; }
struct Resolver { METHOD(Conv2D) METHOD(Mean) METHOD(Reshape) METHOD(AveragePool2D) METHOD(Quantize) METHOD(EthosU) };
int main() {
  Resolver resolver;
  std::fwrite(model_t::kModel, 1, model_t::kModelBytes, stdout);
  return !model_t::RegisterOperators(resolver) || reinterpret_cast<std::uintptr_t>(model_t::kModel) % 16;
}
"""


@pytest.mark.parametrize(("keys", "file"), [(MICRO, "model.tflite"), ({"npu": "ethos-u55-128"}, "model_vela.tflite")])
def test_an_export_holds_the_file_as_an_aligned_array_with_its_operators(project, tmp_path, keys, file):
    task = {"type": "classification", "classes": list("abcde")}
    built(project, classifier(), {"t": ("litert", keys | {"input": "image"})}, task=task)
    folder = exported(project, "t")
    (tmp_path / "main.cc").write_text(FIRMWARE)
    command = [
        "g++",
        "-std=c++17",
        "-Wall",
        "-Werror",
        "-I",
        folder,
        "main.cc",
        folder / "model_data.cc",
        "-o",
        "firmware",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "firmware"], capture_output=True, check=True)
    assert done.stdout == (folder / file).read_bytes() and b"labels.txt" not in done.stdout
    assert (b"Conv2D" if keys == MICRO else b"EthosU") in done.stderr.split()
    assert manifest(folder)["runtime"]["min_runtime_version"] == "2.3.0"
    if keys == MICRO:
        arena = project.metrics("t")["arena_bytes"]
        assert 16 * 16 * (3 + 8) < arena < 20_000 and f"kArenaBytes = {arena};" in (folder / "model_data.h").read_text()
