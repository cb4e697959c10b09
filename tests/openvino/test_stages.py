"""The stages, from params.yaml to metrics, with the real OpenVINO."""

from dataclasses import replace

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.targets.openvino import convert
from stages.targets.openvino.backend import OPENVINO
from stages.targets.openvino.deployment import OpenvinoDeployment
from tests.coreml.toolchains import call
from tests.quantize.networks import Net
from tests.support.converted import artifacts, build, check_slowest_operators, check_verify, tiny_project
from tests.support.models import parse
from tests.support.project import Project

pytestmark = pytest.mark.pipeline

TASK = {"type": "classification"}
TARGETS = {precision: {"precision": precision} for precision in ("fp32", "fp16", "int8")}


def inside(function, *arguments):
    return call(f"tests.openvino.inside:{function}", *arguments, toolchain="openvino")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = tiny_project(Project(tmp_path_factory.mktemp("openvino") / "project"), "openvino", TARGETS, task=TASK)
    build(project, "openvino")
    return project


def test_each_precision_is_stored_and_scored_as_asked(built):
    for name, weights in zip(TARGETS, ("f32", "f16", "i8"), strict=True):
        found = inside("read", built.root / "artifacts" / name)
        assert found == {"inputs": [("image", [1, 3, 16, 16])], "outputs": [("logits", [1, 20])], "weights": weights}
    full, half, integer = (built.metrics(name)["sqnr_db"] for name in TARGETS)
    assert full > 100 > half > 55 and half > integer > 30
    sizes = [(built.root / "artifacts/int8" / file).stat().st_size for file in ("model.xml", "model.bin")]
    assert built.metrics("int8")["size_bytes"] == sum(sizes)


def test_precision_is_pinned_and_telemetry_is_off(built):
    assert inside("pinned_precision", built.root / "artifacts/int8") == "f32"
    assert inside("telemetry") == ("openvino.tools.ovc.telemetry_stub", ["numpy", "openvino"])


def test_it_is_timed_beside_float_and_the_report_says_on_what(built):
    build(built, "openvino", "int8", stages=["benchmark-{}"], upstream=False)
    speed = built.metrics("int8.speed")
    assert speed["speedup"] == pytest.approx(speed["float_latency_ms"] / speed["latency_ms"], rel=0.02)
    built.run_stages("report")
    page = (built.root / "report/index.html").read_text()
    assert all(text in page for text in (speed["timed_in"], speed["cpu"], "pinned to f32"))


def test_another_folder_gets_the_same_bytes(built, tmp_path):
    other = tiny_project(Project(tmp_path / "quite another"), "openvino", TARGETS, task=TASK)
    build(other, "openvino", *reversed(TARGETS), stages=["{}"])
    assert artifacts(other) == artifacts(built)


def test_a_corrupted_or_missing_weight_shows(project, capsys):
    build(tiny_project(project, "openvino", {"a": {"precision": "fp32"}}), "openvino")
    file = project.root / "artifacts/a/model.bin"
    weights = file.read_bytes()
    file.write_bytes(bytes(400) + weights[400:])
    build(project, "openvino", stages=["evaluate-{}"], upstream=False)
    assert project.metrics("a")["sqnr_db"] < 20
    assert "model.bin is not the file that was built" in capsys.readouterr().err
    file.write_bytes(weights[:400])
    with pytest.raises(UserError, match=r"OpenVINO cannot load model\.xml: \w"):
        build(project, "openvino", stages=["evaluate-{}"], upstream=False)


def test_a_wrong_conversion_is_not_published(project, monkeypatch):
    class Faulty:
        def save(model, path):
            copy = model.clone()
            next(node for node in copy.graph if node.op_type == "Relu").op_type = "Abs"
            io.save(copy, path)

    monkeypatch.setattr(convert, "io", Faulty)
    with pytest.raises(
        UserError, match=r"than the source: its output 'logits'.* Every pass is sound.* reads or computes"
    ):
        build(tiny_project(project, "openvino", {"a": {}}), "openvino")
    assert not (project.root / "artifacts/a").exists()


def test_a_fault_in_a_last_pass_is_named(project, monkeypatch):
    def faulty(editor):
        next(node for node in editor.graph if node.op_type == "Relu").op_type = "Abs"

    monkeypatch.setattr(convert, "OPENVINO", replace(OPENVINO, finishing=[faulty]))
    with pytest.raises(UserError, match="first differ after the pass faulty"):
        build(tiny_project(project, "openvino", {"a": {}}), "openvino")


def test_a_model_that_crashes_openvino_is_refused_with_the_way_past_it(project):
    """Its generated kernels crash on three chained attentions that have no output projection."""
    net, x = Net([1, 144, 16]), "x"
    for _ in range(3):
        query, key, value = (net.linear(x, 16, 16) for _ in range(3))
        weights = net.Softmax(net.Div(net.MatMul(query, net.Transpose(key, perm=[0, 2, 1])), 4.0))
        x = net.Add(x, net.MatMul(weights, value))
    targets = {"a": {"precision": "fp32"}, "b": {"precision": "fp32", "snippets": False}}
    tiny_project(project, "openvino", targets, net.model(x), images=None)
    with pytest.raises(UserError, match=r"OpenVINO crashes .* set `snippets: false`"):
        build(project, "openvino", "a")
    assert not (project.root / "artifacts/a").exists()
    build(project, "openvino", "b", upstream=False)
    assert project.metrics("b")["sqnr_db"] > 100
    notes = OpenvinoDeployment(project.read_json("artifacts/b/provenance.json")).notes()
    assert "SNIPPETS_MODE: DISABLE" in notes[0]


def test_a_uint8_image_further_inputs_and_a_cut(project):
    model = parse(
        """net (float[1] unread, int64[1, 2] size, uint8[1, 16, 16, 3] photo)
            => (float[1, 128, 2] boxes, int64[1, 2] echo, float[1, 4, 8, 8] map) {
            a = Transpose <perm = [0, 3, 1, 2]> (photo)
            b = Cast <to = 1> (a)
            map = Conv <strides = [2, 2]> (b, w)
            d = Reshape(map, rows)
            e = Cast <to = 1> (size)
            boxes = Mul(d, e)
            echo = Identity(size)
        }""",
        w=(4, 3, 2, 2),
        rows=np.array([1, 128, 2]),
    )
    targets = {"whole": {"precision": "fp32"}, "body": {"cut": {"outputs": ["map"]}}}
    build(tiny_project(project, "openvino", targets, model, inputs={"size": [[20, 30]], "unread": [0]}), "openvino")
    assert inside("read", project.root / "artifacts/body")["outputs"] == [("map", [1, 4, 8, 8])]
    assert project.metrics("whole")["sqnr_db"] > 100 and project.metrics("body")["sqnr_db"] > 30


def test_an_unsupported_operator_is_named(project):
    model = parse(
        """net (float[1, 3, 8, 8] image) => (float[1, 4] determinants) {
            a = Conv(image, w)
            [det] determinants = Det(a)
        }""",
        w=(4, 3, 1, 1),
    )
    with pytest.raises(UserError, match=r"OpenVINO cannot convert .*Det.*\nSet `cut`"):
        build(tiny_project(project, "openvino", {"a": {"precision": "fp32"}}, model), "openvino")


def test_only_int8_needs_images(project):
    build(tiny_project(project, "openvino", {"a": {"precision": "fp16"}}, images=None), "openvino")
    assert project.read_json("artifacts/a/provenance.json")["samples"] is None
    with pytest.raises(UserError, match="INT8 calibrates on real samples"):
        tiny_project(project, "openvino", {"a": {}}, images=None).run_stages()


@pytest.mark.slow
def test_verify_rebuilds_it_and_finds_a_changed_byte(project):
    check_verify(project, "openvino", "model.bin")


def test_a_slower_artifact_is_called_out_with_its_operators(project):
    check_slowest_operators(project, "openvino", "Convolution")
