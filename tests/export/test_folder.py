"""An export, used with no edgekiln."""

import hashlib
import json
import runpy

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_module, task_names
from tests.export.building import edit_manifest, exported, manifest, results, run_py
from tests.support.converted import tiny_project
from tests.support.models import parse
from tests.support.scripted import scripted_model


def test_the_known_input_gives_the_known_results_and_is_no_photo_of_the_users(export, export_once):
    assert "gives the known outputs" in run_py(export, "--check").stdout
    assert results(export, export / "known/input.png") == [json.loads((export / "known/results.json").read_text())]
    photos = {path.read_bytes() for path in (export_once.parents[2] / "data/images").iterdir()}
    assert not photos & {path.read_bytes() for path in export.rglob("*") if path.is_file()}
    assert not list(export.rglob("__pycache__"))


def test_a_port_needs_only_the_manifest(export):
    described = manifest(export)
    tensors = dict(np.load(export / described["known"]["tensors"]["inputs"]["file"]))
    needed = [part for part in described["parts"] if part["needed"]]
    assert [part["role"] for part in needed] == ["body", "tail"]
    for part in needed:
        session = onnxruntime.InferenceSession(export / part["files"][0])
        feeds = {port["name"]: tensors[port["tensor"]] for port in part["inputs"]}
        for port, array in zip(part["outputs"], session.run([p["name"] for p in part["outputs"]], feeds), strict=True):
            assert [list(array.shape), array.dtype.name] == [port["shape"], port["dtype"]]
            tensors[port["tensor"]] = array
    np.testing.assert_allclose(tensors["logits"], np.load(export / "known/outputs.npz")["logits"], atol=1e-5)
    assert described["files"]["model.onnx"] == hashlib.sha256((export / "model.onnx").read_bytes()).hexdigest()


def test_the_check_fails_on_other_preprocessing_other_outputs_and_other_files(export):
    original = manifest(export)
    edit_manifest(export, lambda content: content["preprocess"]["settings"].update(color="bgr"))
    assert "FAIL  input image" in run_py(export, "--check", status=1).stdout

    # As a runtime that computes wrongly would look.
    np.savez(export / "known/outputs.npz", logits=-np.load(export / "known/outputs.npz")["logits"])
    edit_manifest(export, lambda content: content.update(original))
    assert "is not the file that was exported" in run_py(export, "--check", status=1).stderr
    edit_manifest(export, lambda content: content["files"].pop("known/outputs.npz"))
    assert "FAIL  output logits" in run_py(export, "--check", status=1).stdout
    assert json.loads(run_py(export, "--time", "--runs=1", status=1).stdout)["check_passed"] is False


def test_a_mistake_gets_one_line(export):
    (export / "notes.png").write_text("no picture")
    assert "not in a format" in run_py(export, export / "notes.png", status=1).stderr
    assert run_py(export, "absent.png", status=1).stderr == "error: absent.png is not a file.\n"
    (export / "tail.onnx").unlink()
    assert "tail.onnx is missing" in run_py(export, "--check", status=1).stderr


def test_timing_counts_the_runs_and_has_float_beside_it(export):
    timed = json.loads(run_py(export, "--time", "--runs=7", "--threads=2").stdout)
    assert (timed["runs"], timed["threads"], timed["artifact_id"]) == (7, 2, manifest(export)["artifact_id"])
    assert 0 < timed["latency_p10_ms"] <= timed["latency_ms"] <= timed["latency_p90_ms"]
    assert timed["fps"] == pytest.approx(1000 / timed["frame_ms"], rel=0.01)
    assert timed["speedup"] == pytest.approx(timed["float_latency_ms"] / timed["latency_ms"], rel=0.01)
    assert timed["runtime"] == f"onnxruntime {onnxruntime.__version__}"


def test_each_image_input_takes_a_file(project):
    model = parse(
        "g (float[1, 3, 4, 4] left, float[1, 3, 4, 4] right) => (float[1, 3, 4, 4] y) { y = Sub(left, right) }"
    )
    images = {side: project.add_images(f"data/{side}", 6, seed=len(side)) for side in ("left", "right")}
    folder = exported(tiny_project(project, "cut", {"t": {}}, model, images=images), "t")
    for name, level in (("white", 255), ("black", 0)):
        Image.new("RGB", (9, 9), (level,) * 3).save(folder.parent / f"{name}.png")
    found = results(folder, "white.png", "black.png", "black.png", "white.png")
    assert [set(each["outputs"]["y"]["values"]) for each in found] == [{1.0}, {-1.0}]
    assert "takes 2 image(s) at a time (left, right), and got 1" in run_py(folder, "white.png", status=1).stderr


def test_a_model_that_takes_no_image_is_checked_on_arrays(project):
    model = parse("g (float[1, 7] x) => (float[1, 7] y) { y = Relu(x) }")
    folder = exported(tiny_project(project, "cut", {"t": {}}, model, images=None), "t")
    assert manifest(folder)["known"]["input"] == "known/input.npz"
    run_py(folder, "--check")


def test_boxes_are_in_the_images_own_pixels(project):
    model = scripted_model({"rows": np.array([[[32.0, 32, 16, 8, 1, 0.1, 0.9]]])})
    task = {"type": "detection", "format": "yolov5", "classes": ["cat", "dog"]}
    folder = exported(
        tiny_project(project, "cut", {"t": {}}, model, task=task, preprocess={"resize": "letterbox"}), "t"
    )
    Image.new("RGB", (256, 128)).save(folder.parent / "wide.png")
    assert results(folder, "wide.png") == [
        {"detections": [{"box": [96, 48, 160, 80], "score": 0.9, "class": 1, "name": "dog"}]}
    ]
    assert manifest(folder)["classes"] == ["cat", "dog"]
    assert "rows [1, 1, 7] has a row for each box" in manifest(folder)["decoding"]["steps"][0]


def test_an_artifact_that_was_not_scored_is_not_exported(project):
    exported(tiny_project(project, "cut", {"t": {}}), "t")
    with (project.root / "artifacts/t/model.onnx").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(UserError, match=r"not the artifact that metrics/t\.json scored"):
        project.run_stage("export-folder@t")


@pytest.mark.parametrize("task", task_names())
def test_every_task_can_be_exported_and_described(task):
    assert task_module(task, "results") and task_module(task, "porting")


def test_the_stage_records_the_verdict_and_run_py_refuses_one_that_failed(project):
    def export_with(gates):
        tiny_project(project, "quantize", {"t": {"mode": "fp16"}}, gates={"t": gates})
        return exported(project, "t", forced=False)

    folder = export_with({"size_bytes": {"max": 1}})
    verdict = manifest(folder)["verdict"]
    assert [verdict["passed"], verdict["forced"], [each["kind"] for each in verdict["reasons"]]] == [
        False,
        False,
        ["gate"],
    ]
    assert verdict["reasons"][0]["message"] in manifest(folder)["notes"][0]
    for arguments in ("--check", "--time", folder / "known/input.png"):
        refused = run_py(folder, arguments, status=1)
        assert "size_bytes" in refused.stderr and "--force" in refused.stderr and not refused.stdout
    with pytest.raises(Exception, match="t failed its verdict"):
        runpy.run_path(folder / "run.py")["load"]()
    edit_manifest(folder, lambda content: content["verdict"].update(passed=True))
    assert "FAIL  manifest.json: verdict.passed" in run_py(folder, "--check", status=1).stdout

    run_py(export_with({"size_bytes": {"max": 1e9}}), "--check")


def test_an_exports_job_changes_with_what_its_verdict_reads_and_no_more(project):
    def job(gates, **settings):
        tiny_project(project, "cut", {"t": {}, "other": {}}, gates=gates, **settings)
        project.write_params(project.params | {"export": {"t": {}}})
        project.run_stages()
        return project.read_json("build/config/export-folder/t.json")

    plain, gate = job({}), {"size_bytes": {"max": 1}}
    assert job({"other": gate}) == plain and "metrics" in plain["inputs"]
    assert plain not in (job({"t": gate}), job({}, unconfirmed=["task"]))
