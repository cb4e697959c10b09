"""A port that follows the manifest gets the known results, in Python with none of our code, and in C++."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from stages.export.tolerance import tolerance
from stages.lib.declare.plugins import task_names
from tests.coreml.toolchains import call
from tests.export import runtimes
from tests.export.building import exported, manifest, run_py
from tests.export.port import Port, matches, raw
from tests.hailo import graphs
from tests.support.converted import tiny_project
from tests.support.models import parse
from tests.support.needs import need
from tests.support.project import REPOSITORY

pytestmark = pytest.mark.pipeline


def network(outputs, nodes, channels, **weights):
    text = f"""g (float[1, 3, 32, 48] image) => ({outputs}) {{
        [first] a = Conv <strides = [4, 4]> (image, w1, b1) b = Relu(a) [last] x = Conv(b, w2, b2) {nodes} }}"""
    return parse(text, w1=(16, 3, 4, 4), b1=(16,), w2=(channels, 16, 1, 1), b2=(channels,), **weights)


def rows(extra, more_outputs="", more_nodes="", **weights):
    """As YOLOv8 gives them, for two classes."""
    scales = np.float32([48, 32, 20, 20, 1, 1, *extra])[:, None]
    nodes = f"c = Reshape(x, flat) d = Mul(c, gain) e = Sigmoid(d) y = Mul(e, scales) {more_nodes}"
    outputs = f"float[1, {len(scales)}, 96] y{more_outputs}"
    return network(
        outputs, nodes, len(scales), flat=np.array([1, -1, 96]), gain=np.float32(3), scales=scales, **weights
    )


VECTOR = network("float[1, 6] y", "c = GlobalAveragePool(x) d = Flatten(c) y = Mul(d, gain)", 6, gain=np.float32(5))
MAPS = network("float[1, 3, 8, 12] y", "y = Identity(x)", 3)
STEPS = network(
    "float[1, 12, 4] y", "c = ReduceMean <axes = [2], keepdims = 0> (x) y = Transpose <perm = [0, 2, 1]> (c)", 4
)
LETTERBOX = {"resize": "letterbox", "color": "bgr", "mean": [100, 110, 120], "std": [60, 50, 70]}
CROP = {"resize": "crop", "short_side": 50, "interpolation": "pil-bilinear", "mean": 127.5, "std": 127.5}
# The model, the task's other keys, and the preprocessing.
CASES = {
    "classification": (VECTOR, {"classes": list("abcdef")}, CROP),
    "multilabel": (VECTOR, {"threshold": 0.3}, CROP),
    "embedding": (VECTOR, {}, {}),
    "tensors": (MAPS, {}, LETTERBOX),
    "text": (STEPS, {"characters": "abc"}, LETTERBOX),
    "image": (MAPS, {"range": [-1, 1]}, {}),
    "depth": (network("float[1, 1, 8, 12] y", "y = Exp(x)", 1), {}, {}),
    "segmentation": (MAPS, {}, LETTERBOX),
    "detection": (rows([]), {"format": "yolov8"}, LETTERBOX),
    "instances": (
        rows([1, -1], ", float[1, 2, 8, 12] z", "z = Conv(b, w3)", w3=(2, 16, 1, 1)),
        {"format": "yolov8"},
        LETTERBOX,
    ),
    "pose": (rows([48, 32, 1] * 2), {"format": "yolov8", "keypoints": 2}, LETTERBOX),
    "pose-heatmaps": (MAPS, {"format": "heatmaps", "top_down": False}, LETTERBOX),
}
NMS = {"nms": {}}
TARGETS = [
    *((section, {}, case) for section in ("quantize", "litert") for case in CASES),
    *(pytest.param("openvino", {}, case, marks=[] if case == "segmentation" else pytest.mark.slow) for case in CASES),
    *((section, NMS, "detection") for section in ("quantize", "litert", "openvino")),
    ("quantize", {"input": "image", "cut": {"outputs": ["last"]}}, "detection"),
    ("cut", {"cut": {"outputs": ["last"]}}, "detection"),
    ("litert", {"integer_only": True, "cut": {"outputs": ["last"]}}, "detection"),
    ("litert", {"integer_only": True, "input": "image"}, "segmentation"),
]


def run(file, inputs):
    if file.suffix == ".onnx":
        return runtimes.onnx(file, inputs)
    name = {".tflite": "litert", ".xml": "openvino"}[file.suffix]
    return call(f"tests.export.runtimes:{name}", file, inputs, toolchain=name)


def export_of(project, section, keys, case):
    model, task, preprocess = CASES[case]
    task = {"type": case.partition("-")[0]} | task
    return exported(tiny_project(project, section, {"t": keys}, model, task=task, preprocess=preprocess), "t")


@pytest.mark.parametrize("name", ["mask", "class", "text", "counts"])
def test_an_output_of_any_name_gets_a_tolerance(name):
    known, other = ({"outputs": {name: {"shape": [2], "values": [0.0, last]}}} for last in (0.0, 1.0))
    assert tolerance(known, [other]) == {"entries": None, "within": {"values": 3.0}}


def test_every_task_has_a_case():
    assert {case.partition("-")[0] for case in CASES} == set(task_names())


@pytest.mark.parametrize(
    ("section", "keys", "case"), TARGETS, ids=lambda each: "+".join(each) if isinstance(each, dict) else each
)
def test_a_port_gets_the_known_results_and_a_careless_one_does_not(project, section, keys, case):
    folder = export_of(project, section, keys, case)
    port = Port(folder, run)
    assert matches(folder, port.results())
    (image,) = port.parts[0]["inputs"]
    steps = port.manifest["preprocess"]["steps"]
    assert steps[-1].endswith(f"as {image['dtype']} {image['shape']} in {image['layout'].upper()} order.")
    assert any("(pixel - " in step for step in steps) != image["pixels"]
    port.pixels = 255 - port.pixels[::-1]
    assert not matches(folder, port.results())


def test_the_known_tensors_can_be_read_without_numpys_format(project):
    folder = export_of(project, "quantize", {"input": "image"}, "instances")
    tensors = manifest(folder)["known"]["tensors"]
    for record in tensors.values():
        np.testing.assert_equal(raw(folder, record["raw"]), dict(np.load(folder / record["file"])))
    given = run(folder / "model.onnx", raw(folder, tensors["inputs"]["raw_pixels"]))
    np.testing.assert_equal(given, raw(folder, tensors["outputs"]["raw"]))


@pytest.mark.parametrize("section", ["quantize", "litert"])
def test_run_py_checks_and_times_an_artifact_with_a_head_that_gives_boxes(project, section):
    target = NMS | {"input": "tensor", "cut": {"inputs": ["last"]}}
    model, task, preprocess = CASES["detection"]
    tiny_project(project, section, {"t": target}, model, task={"type": "detection"} | task, preprocess=preprocess)
    folder = exported(project, "t", with_float=True)
    assert matches(folder, Port(folder, run).results())
    if section == "quantize":
        timed = json.loads(run_py(folder, "--time", "--runs", "2").stdout)
        assert timed["check_passed"] and timed["float_latency_ms"] > 0


def test_the_cpp_example_gets_the_known_results(project, tmp_path):
    folders = (Path(each).parent for each in os.get_exec_path())
    library = next((each for each in folders if (each / "lib/libonnxruntime.so").exists()), None)
    need(library and shutil.which("g++"), "g++, and ONNX Runtime's C++ library beside a folder of PATH")
    headers = next(library.glob("include/**/onnxruntime_cxx_api.h")).parent
    linking = [f"-L{library}/lib", f"-Wl,-rpath,{library}/lib", "-lonnxruntime"]
    source, program = REPOSITORY / "examples/cpp/detect.cc", tmp_path / "detect"
    subprocess.run(["g++", "-std=c++17", "-Wall", f"-I{headers}", source, *linking, "-o", program], check=True)

    task = {"type": "detection", "format": "yolov5", "classes": ["cat", "dog", "fox"]}
    folder = exported(
        tiny_project(project, "quantize", {"t": NMS}, graphs.yolov5(), task=task, preprocess=LETTERBOX), "t"
    )
    done = subprocess.run([program, folder, folder / "known/input.png"], capture_output=True, check=True)
    assert matches(folder, json.loads(done.stdout))
    done = subprocess.run([program, folder, folder / "manifest.json"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: cannot read the image")
