"""What an export says of each target, and how run.py calls its runtime."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.coreml.toolchains import python_of
from tests.export.building import exported, fresh_python, manifest, run_py
from tests.export.port import Port, matches, raw
from tests.hailo import graphs
from tests.hailo.conftest import sdk  # noqa: F401 (a fixture)
from tests.hailo.harness import set_up
from tests.support.converted import tiny_project
from tests.support.scripted import write

CLASSIFICATION, YOLOV5 = {"type": "classification"}, {"type": "detection", "format": "yolov5"}

# The part of HailoRT 4.21's Python API that run.py calls. It checks what it is given, and replays stored outputs.
HAILORT = """
import contextlib, enum, pathlib, types
import numpy as np

class HailoRTException(Exception): pass
FormatType = enum.Enum("FormatType", "UINT8 FLOAT32")
HailoSchedulingAlgorithm = enum.Enum("HailoSchedulingAlgorithm", "ROUND_ROBIN")
FILE = pathlib.Path(__file__).with_name("chip.npz")
STORED = {name.replace("|", "/"): array for name, array in np.load(FILE).items()}

class Stream:
    def __init__(self, name):
        self.name, self.shape = name, list(STORED[name].shape)
    def set_format_type(self, type):
        assert type.name.lower() == STORED[self.name].dtype.name
    def set_buffer(self, buffer):
        assert buffer.flags.c_contiguous and buffer.dtype == STORED[self.name].dtype
        np.testing.assert_array_equal(buffer, STORED[self.name])
    def get_buffer(self):
        return STORED[self.name]

class Model:
    input = output = Stream
    output_names = [name for name in STORED if "input" not in name]
    def configure(self):
        return contextlib.nullcontext(self)
    def create_bindings(self, input_buffers=None, output_buffers=None):
        assert list(output_buffers) == self.output_names
        return self
    def run(self, bindings, timeout):
        assert bindings == [self]

class VDevice(contextlib.nullcontext):
    create_params = types.SimpleNamespace
    def __init__(self, params):
        assert params.group_id == "SHARED"
    def __enter__(self):
        return self
    def create_infer_model(self, hef_source):
        assert pathlib.Path(hef_source).is_file()
        return Model()
"""


def body(folder):
    return next(part for part in manifest(folder)["parts"] if part["role"] == "body")


def assert_a_port_feeds_it_as_known(folder):
    """For a runtime that does not run here. The port also decodes the known outputs."""
    port, tensors = Port(folder), manifest(folder)["known"]["tensors"]
    (image,), (expected,) = body(folder)["inputs"], raw(folder, tensors["inputs"]["raw_pixels"]).values()
    assert np.abs(port.fed(image).astype(int) - expected).max() <= 1
    assert matches(folder, port.results(raw(folder, tensors["outputs"]["raw"])))


def requirements(folder):
    lines = (folder / "requirements.txt").read_text().splitlines()
    return dict(line.split("==", 1) for line in lines if not line.startswith("#"))


def resolved(folder, python):
    """The versions that a device with this Python would install."""
    uv = [sys.executable, "-m", "uv", "--quiet", "pip", "compile", "--only-binary=:all:", "--python-version", python]
    lines = subprocess.check_output([*uv, "requirements.txt", "-c", "constraints.txt"], cwd=folder, text=True).split()
    return dict(line.split("==") for line in lines if "==" in line)


@pytest.mark.usefixtures("sdk")
@pytest.mark.pipeline
def test_a_hefs_ports_say_how_its_streams_hold_the_tensors(project, tmp_path):
    set_up(project, graphs.yolov5(), {"task": YOLOV5})
    folder = exported(project, "t")
    assert "HailoRT cannot be imported" in run_py(folder, "--check", status=1).stderr
    older, newer = (resolved(folder, python) for python in manifest(folder)["pythons"])
    assert (older["numpy"][0], newer["numpy"][0]) == ("1", "2") and "onnxruntime" in older
    assert "HailoRT 4.23 or a later 4.x" in manifest(folder)["runtime"]["notes"][0]

    known = dict(np.load(folder / "known/inputs.npz")) | dict(np.load(folder / "known/body_outputs.npz"))
    streams = {}
    for port in (*body(folder)["inputs"], *body(folder)["outputs"]):
        array = known[port["tensor"]].transpose(port["axes"]).reshape(port["shape"])
        streams[port["name"].replace("/", "|")] = (np.rint(array * 255) if port["pixels"] else array).astype(
            port["dtype"]
        )
    assert_a_port_feeds_it_as_known(folder)
    write(project, "hailort/hailo_platform.py", HAILORT)
    np.savez(project.root / "hailort/chip.npz", **streams)
    python = fresh_python(folder, tmp_path / "env")
    run_py(folder, "--check", python=python, env={"PYTHONPATH": str(project.root / "hailort")})


@pytest.mark.usefixtures("sdk")
def test_a_hef_with_nms_has_no_tail(project):
    set_up(project, graphs.yolov5(), {"task": YOLOV5}, nms={"meta_arch": "yolov5"})
    described = manifest(exported(project, "t"))
    assert described["decoding"]["in_artifact"] and described["parts"][-1]["role"] == "body"
    assert any("emulator" in note for note in described["notes"])


@pytest.mark.pipeline
@pytest.mark.parametrize(
    ("model", "task", "target", "outputs"),
    [
        (
            None,
            CLASSIFICATION,
            {"classes": list("abcdefghijklmnopqrst"), "input": "image"},
            ["logits", "classLabel", "classLabel_probs"],
        ),
        (graphs.yolov5, YOLOV5, {"nms": {}, "classes": ["cat", "dog", "fox"]}, ["confidence", "coordinates"]),
    ],
    ids=["classifier", "nms"],
)
def test_a_package_is_described_as_an_app_sees_it(project, model, task, target, outputs):
    folder = exported(tiny_project(project, "coreml", {"t": target}, model and model(), task=task), "t")
    if task == CLASSIFICATION and target.get("input") == "image":
        assert_a_port_feeds_it_as_known(folder)
    assert [port["name"] for port in body(folder)["outputs"]] == outputs
    assert body(folder)["inputs"][0]["pixels"] and manifest(folder)["classes"][:3] == target["classes"][:3]
    assert requirements(folder).keys() == {"coremltools", "numpy", "opencv-python-headless", "pillow"}
    assert "imageCropAndScaleOption to .scaleFill" in manifest(folder)["runtime"]["notes"][-1]
    assert "coremltools" in resolved(folder, manifest(folder)["pythons"][1])
    if sys.platform != "darwin":
        # coremltools itself, with this environment's OpenCV behind it.
        paths = [next(python_of("coreml").parents[1].glob("lib/*/site-packages")), *sys.path[1:]]
        refused = run_py(folder, "--check", status=1, env={"PYTHONPATH": ":".join(map(str, paths))})
        assert "only supported on macOS" in refused.stderr


@pytest.mark.pipeline
@pytest.mark.parametrize(("section", "package"), [("litert", "ai-edge-litert"), ("openvino", "openvino")])
def test_float_is_timed_in_the_artifacts_own_runtime(project, section, package):
    folder = exported(tiny_project(project, section, {"t": {"cut": {"outputs": ["relu2"]}}}), "t", with_float=True)
    paths = next(python_of(section).parents[1].glob("lib/*/site-packages"))
    timed = json.loads(run_py(folder, "--time", "--runs=2", env={"PYTHONPATH": str(paths)}).stdout)
    assert timed["check_passed"] and timed["float_runtime"] == timed["runtime"]
    assert timed["runtime"] == f"{package} {requirements(folder)[package]}"
    assert package in resolved(folder, manifest(folder)["pythons"][1])
