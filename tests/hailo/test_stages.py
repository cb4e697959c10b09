"""The four stages in this process, beside the stand-in. A wrong layout, order or range scores under 15 dB."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from stages.lib.declare.errors import UserError
from stages.targets.hailo import emulate
from stages.targets.hailo.compile import hailort_version
from tests.hailo import graphs
from tests.hailo.harness import IMAGENET, STAGES, artifact_files, build, provenance, seen_by_sdk, set_up
from tests.support import models

pytestmark = pytest.mark.usefixtures("sdk")

RIGHT_DB = 30


def script(project):
    return (project.root / "artifacts/t/model.alls").read_text().splitlines()


def test_by_default_the_chip_takes_raw_pixels_from_a_mapped_file(project, capfd):
    build(project, model={"preprocess": IMAGENET, "task": {"type": "classification"}}, arch="hailo8l")

    assert script(project) == [
        "input_normalization = normalization([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])",
        "model_optimization_flavor(optimization_level=1, compression_level=0)",
        "model_optimization_config(calibration, batch_size=8, calibset_size=8)",
    ]
    seen = seen_by_sdk(project)
    assert seen["calibration"]["mapped"] and seen["ranges"]["t/input_layer1"][1] > 100
    metrics = project.metrics("t")
    assert metrics["sqnr_db"] > RIGHT_DB and metrics["agreement"] == 100
    assert metrics["size_bytes"] == (project.root / "artifacts/t/model.hef").stat().st_size
    assert artifact_files(project) == ["head.onnx", "model.alls", "model.hef", "provenance.json", "tail.onnx"]
    expected = {"arch": "hailo8l", "sdk_version": "3.33.1", "hailort_version": "4.23", "calibration_images": 8}
    expected |= {"optimization_level": 1, "compression_level": 0, "gpu": False}
    assert provenance(project)["hailo"].items() >= expected.items()
    assert "8 images are few for optimization level 1" in capfd.readouterr().err


def test_normalizing_on_the_host_changes_the_script_and_the_data_together(project):
    build(project, model={"preprocess": IMAGENET}, normalize_on_chip=False, cut=None)

    assert not any("normalization" in line for line in script(project))
    low, high = seen_by_sdk(project)["ranges"]["t/input_layer1"]
    assert -2.2 < low < 0 < high < 2.7
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB
    assert artifact_files(project) == ["model.alls", "model.hef", "provenance.json"]


def test_a_graph_that_normalizes_by_itself_keeps_its_own_layers(project):
    build(project, graphs.self_normalizing())
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB


@pytest.mark.parametrize("inputs", ["auto", ["scaled"], ["left", "right"]])
def test_a_cut_inside_the_graph_calibrates_on_what_the_head_gives(project, inputs, capfd):
    build(project, graphs.self_normalizing(), cut={"inputs": inputs})

    seen = seen_by_sdk(project)
    assert seen["arguments"] == {"start_node_names": ["left", "right"], "end_node_names": ["sum"]}
    assert "normalization" not in seen["script"] and seen["ranges"]["t/input_layer1"][0] < -5
    assert provenance(project)["hailo"]["normalization"] is None
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB
    assert "the body starts inside the graph" in capfd.readouterr().err


@pytest.mark.parametrize("outputs", [["c"], ["conv2"]])
def test_the_sdk_gets_the_whole_graph_and_node_names(project, outputs):
    build(project, cut={"outputs": outputs})

    assert seen_by_sdk(project)["arguments"] == {"start_node_names": ["image"], "end_node_names": ["conv2"]}
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB


@pytest.mark.parametrize("order", [list, lambda outputs: outputs[::-1]], ids=["as given", "reversed"])
def test_outputs_are_matched_whatever_their_order(project, sdk, monkeypatch, order):
    monkeypatch.setattr(sdk.parser, "output_order", order)
    build(project, graphs.cubes())

    outputs = provenance(project)["hailo"]["outputs"]
    assert [(port["tensor"], port["layer"], port["axes"]) for port in outputs] == [
        ("first", "t/conv1", [0, 2, 3, 1]),
        ("second", "t/conv2", [0, 2, 3, 1]),
    ]
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB


def test_an_unusual_layout_is_found_from_the_values(project, sdk, monkeypatch):
    run = sdk.emulator.Emulator.run
    monkeypatch.setattr(sdk.emulator.Emulator, "run", lambda *given: [a.transpose(2, 1, 0) for a in run(*given)])
    build(project, graphs.cubes())

    assert provenance(project)["hailo"]["outputs"][0]["axes"] == [0, 1, 3, 2]
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB


def test_a_wrong_translation_is_called_out(project, sdk, monkeypatch, capfd):
    run = sdk.emulator.Emulator.run
    monkeypatch.setattr(sdk.emulator.Emulator, "run", lambda *given: [array * 1.5 for array in run(*given)])
    build(project, graphs.cubes(), until="hailo-parse")
    assert "first differs from the ONNX's by 50%" in capfd.readouterr().err


def test_a_wrong_normalization_would_show_in_the_score(project):
    build(project, graphs.cubes(), until="hailo-compile")
    (project.root / "artifacts/t/provenance.json").write_text(json.dumps(provenance(project) | {"pixel_inputs": []}))
    project.run_stages("evaluate-hailo@t")
    assert project.metrics("t")["sqnr_db"] < 15


@pytest.mark.parametrize("dtype", ["float", "uint8"])
def test_a_graph_that_takes_nhwc(project, dtype):
    build(project, graphs.channels_last(dtype))

    record = provenance(project)["hailo"]
    assert record["inputs"][0]["axes"] == [0, 1, 2, 3]
    assert (record["normalization"] is None) == (dtype == "uint8")
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB


def test_only_the_image_of_two_inputs_is_normalized(project):
    gain = np.arange(1, 5).reshape(1, 4, 1, 1).tolist()
    build(project, graphs.with_second_input((1, 4, 1, 1)), {"inputs": {"gain": gain}}, cut=None)

    assert script(project)[0].endswith("[255.0, 255.0, 255.0], t/input_layer1)")
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB


def test_arrays_are_handed_over_as_they_are(project):
    (project.root / "data/images").mkdir()
    for index, array in enumerate(np.random.default_rng(0).normal(size=(3, 3, 8, 8)).astype(np.float32)):
        np.save(project.root / f"data/images/{index}.npy", array)
    build(project, graphs.cubes(), images=0)

    assert script(project)[1:] == ["model_optimization_config(calibration, batch_size=3, calibset_size=3)"]
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB


def test_the_newest_opset_is_lowered_for_the_sdk(project):
    graph = models.classifier(opset=23)
    graph.ir_version = 11
    build(project, graph)
    assert project.metrics("t")["sqnr_db"] > RIGHT_DB


def test_emulating_in_parts_gives_the_same_score(project, monkeypatch):
    build(project, graphs.cubes(), batch_size=3, holdout_samples=7)
    whole = project.metrics("t")
    monkeypatch.setattr(emulate, "VALUES_PER_CALL", 1)
    project.run_stages("evaluate-hailo@t")

    assert project.metrics("t") == whole
    assert project.read_json("build/results/t/details.json")["samples"] == 7


def test_fine_tuning_is_told_the_real_count(project):
    set_up(project, graphs.cubes(), images=1, optimization_level=2, compression_level=1)
    first = project.root / "data/images/0000.png"
    for index in range(255):
        first.with_name(f"copy{index}.png").write_bytes(first.read_bytes() + bytes([index]))
    project.run_stages(*STAGES[:4])

    assert seen_by_sdk(project)["script"]["finetune"] == {"policy": "enabled", "dataset_size": 256, "batch_size": 8}
    assert seen_by_sdk(project)["calibration"]["count"] == 256


def test_a_script_as_windows_saves_it_is_appended(project):
    text = "# normalization([0], [1]) is not wanted\r\nquantization_param([conv1],\xa0precision_mode=a16_w16) \r\n"
    (project.root / "data/extra.alls").write_bytes(text.encode("utf-8-sig"))
    build(project, graphs.cubes(), until="hailo-compile", script="data/extra.alls")

    assert script(project)[-1] == "quantization_param([conv1], precision_mode=a16_w16)"
    assert seen_by_sdk(project)["script"]["wide"] == ["t/conv1"]


def test_a_conversion_in_the_script_is_warned_of(project, capfd):
    (project.root / "data/extra.alls").write_text("rgbx = input_conversion(tf_rgbx_to_hailo_rgb)")
    build(project, graphs.cubes(), until="hailo-optimize", script="data/extra.alls")
    assert "extra.alls:1: the samples are not converted" in capfd.readouterr().err


def test_compile_settings_join_the_script_after_optimizing(project):
    late = {"compiler_optimization_level": "max", "compile_commands": ["allocator_param(automatic_ddr=False)"]}
    build(project, graphs.cubes(), until="hailo-compile", **late)

    assert script(project)[3:] == ["performance_param(compiler_optimization_level=max)", *late["compile_commands"]]
    assert "automatic_ddr" not in seen_by_sdk(project)["script"]
    hef = (project.root / "artifacts/t/model.hef").read_bytes()
    assert b'"compiler_optimization_level": "max", "automatic_ddr": false' in hef


@pytest.mark.parametrize(("arch", "chip"), [("hailo8", "hailo"), ("hailo8l", "hailo-8l")])
def test_the_hailo_onnx_is_ready_for_nx(project, arch, chip):
    build(project, until="hailo-compile", arch=arch, hailo_onnx=True, cut={"outputs": ["conv2"]})

    model = onnx.load(project.root / "artifacts/t/model.onnx")
    onnx.checker.check_model(model)
    assert {entry.key: entry.value for entry in model.metadata_props} == {"chip": chip}
    assert {entry.domain: entry.version for entry in model.opset_import} == {"": 16, "ai.hailo": 1}
    assert model.ir_version == 8
    assert [node.op_type for node in model.graph.node] == ["HailoOp", "Relu", "GlobalAveragePool", "Flatten", "Gemm"]
    assert model.graph.node[0].attribute[0].s == (project.root / "artifacts/t/model.hef").read_bytes()
    source = models.classifier().graph
    assert [*model.graph.input, *model.graph.output] == [*source.input, *source.output]


def test_a_tail_that_needs_a_newer_opset_keeps_it_with_a_warning(project, capfd):
    graph = graphs.ending_in("y = LayerNormalization(features, gain)", "float[1, 4, 8, 8] y", gain=(8,))
    build(project, graph, until="hailo-compile", hailo_onnx=True, cut={"outputs": ["features"]})

    onnx.checker.check_model(project.root / "artifacts/t/model.onnx")
    assert "model.onnx keeps opset 17" in capfd.readouterr().err


def test_a_hailo_10_takes_the_other_generation(project, sdk, monkeypatch):
    set_up(project, arch="hailo10h", sdk={"image": "ab" * 32})
    with pytest.raises(UserError, match=r"holds version 3\.33\.1 .* hailo10h needs version 5\.x"):
        project.run_stages(*STAGES)
    monkeypatch.setattr(sdk, "__version__", "5.2.0")
    project.run_stages(*STAGES[2:5])

    record = provenance(project)
    assert (record["hailo"]["hailort_version"], record["hailo"]["hef_format"]) == ("5.2", 3)
    assert record["toolchains"] == {"suite": {"image": f"sha256:{'ab' * 32}"}}


def test_a_gpu_that_is_asked_for_must_be_there(project, monkeypatch):
    gpus = []
    tensorflow = SimpleNamespace(config=SimpleNamespace(list_physical_devices=lambda kind: gpus))
    monkeypatch.setitem(sys.modules, "tensorflow", tensorflow)
    with pytest.raises(UserError, match="`gpu` is true, but the compiler sees no GPU"):
        build(project, gpu=True)
    gpus.append("GPU:0")
    project.run_stages(*STAGES[3:5])
    assert provenance(project)["hailo"]["gpu"] is True


def test_compiling_needs_only_the_hars(project):
    build(project, until="hailo-optimize")
    shutil.rmtree(project.root / "data")
    (project.root / "build/hailo/t/parse/model.har").unlink()
    project.run_stages("hailo-compile@t")
    assert "model.hef" in artifact_files(project)


@pytest.mark.parametrize(("compiler", "runtime"), [("3.28.0", "4.18"), ("3.34.0", "4.24"), ("5.1.0", "5.1")])
def test_hailort_version(compiler, runtime):
    assert hailort_version(compiler) == runtime
