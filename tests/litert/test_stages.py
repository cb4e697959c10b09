"""The stages, from params.yaml to metrics, with the real LiteRT and Vela."""

from dataclasses import replace

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.step.job import Job
from stages.targets.litert import convert, quantizing
from stages.targets.litert.layers import stored_weights
from stages.targets.litert.program import Quantization
from stages.verdict.verdict import stated_warnings
from tests.coreml.toolchains import call
from tests.litert.building import inside
from tests.support.converted import artifacts, build, check_slowest_operators, check_verify, tiny_project
from tests.support.models import parse
from tests.support.project import Project

pytestmark = pytest.mark.pipeline

CLASSIFICATION = {"type": "classification"}
TARGETS = {
    "fp32": {"precision": "fp32"},
    "fp16": {"precision": "fp16"},
    "int8": {},
    "integer": {"integer_only": True},
    "npu": {"npu": "ethos-u55-128"},
}
FLOAT32, FLOAT16, INT32, INT8 = 0, 1, 2, 9


def tiny(project, targets, *model, **settings):
    return tiny_project(project, "litert", targets, *model, **settings)


def read(project, name, file="model.tflite"):
    return inside("read", project.root / "artifacts" / name / file)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = tiny(Project(tmp_path_factory.mktemp("litert") / "project"), TARGETS, task=CLASSIFICATION)
    build(project, "litert")
    return project


def test_each_precision_is_stored_and_scored_as_asked(built):
    types = {name: read(built, name)["types"] - {INT32} for name in TARGETS}
    assert list(types.values()) == [{FLOAT32}, {FLOAT32, FLOAT16}, {FLOAT32, INT8}, {INT8}, {INT8}]
    scores = {name: built.metrics(name)["sqnr_db"] for name in TARGETS}
    assert scores["fp32"] > 100 > scores["fp16"] > 55 and scores["int8"] > scores["integer"] > 25
    assert built.metrics("int8")["size_bytes"] == (built.root / "artifacts/int8/model.tflite").stat().st_size
    assert {built.metrics(name)["xnnpack_share"] for name in TARGETS} == {100}


def test_an_app_finds_the_sources_names_and_a_channels_last_image(built):
    for name, dtype in (("int8", "float32"), ("integer", "int8")):
        file = read(built, name)
        assert (file["inputs"], file["outputs"]) == ([("image", [1, 16, 16, 3], dtype)], [("logits", [1, 20], dtype)])
        assert file["signatures"] == {"serving_default": {"inputs": ["image"], "outputs": ["logits"]}}
        assert {offset % 16 for offset in file["offsets"]} == {0}
    (image,) = built.read_json("artifacts/integer/provenance.json")["tensors"]["inputs"]
    assert (image["layout"], image["axes"], image["zero_point"]) == ("channels-last", [0, 2, 3, 1], -128)
    assert 0 < image["scale"] <= 1 / 254


def test_vela_compiles_every_operator_and_its_estimates_are_metrics(built):
    assert read(built, "npu", "model_vela.tflite")["operators"] == ["ethos-u"]
    metrics = built.metrics("npu")
    assert metrics["npu_share"] == 100 and "npu_warning" not in metrics
    assert metrics["npu_ms"] == pytest.approx(metrics["npu_cycles"] / 500e3, rel=0.01)
    assert metrics["sram_bytes"] > 16 * 16 * 3 and metrics["flash_bytes"] > 8 * 16 * 9 and metrics["dram_bytes"] == 0
    assert "npu_share" not in built.metrics("integer")


def test_it_is_timed_beside_float_and_the_report_says_what_was_not_run(built):
    build(built, "litert", "npu", "fp32", stages=["benchmark-{}"], upstream=False)
    speed = built.metrics("npu.speed")
    assert speed["speedup"] == pytest.approx(speed["float_latency_ms"] / speed["latency_ms"], rel=0.02)
    assert speed["timed_in"].startswith("LiteRT ") and built.metrics("fp32.speed")["speedup"] == 1
    built.run_stages("report")
    page = (built.root / "report/index.html").read_text()
    assert all(text in page for text in ("No NPU was run", "The costliest layers on the NPU", "conv2 (Conv2D)"))
    assert speed["timed_in"] in page and speed["cpu"] in page


def test_another_folder_gets_the_same_bytes(built, tmp_path):
    other = tiny(Project(tmp_path / "quite another"), TARGETS, task=CLASSIFICATION)
    build(other, "litert", *reversed(TARGETS), stages=["{}"])
    assert artifacts(other) == artifacts(built)


def test_a_corrupted_weight_shows_in_the_score(project, capsys):
    build(tiny(project, {"a": {}}, task=CLASSIFICATION), "litert")
    sound = project.metrics("a")
    inside("corrupt_weights", project.root / "artifacts/a/model.tflite")
    build(project, "litert", stages=["evaluate-{}"], upstream=False)
    assert project.metrics("a")["sqnr_db"] < sound["sqnr_db"] - 15
    assert "is not the file that was built" in capsys.readouterr().err


def forget_activations(program):
    return replace(
        program, operators=[replace(each, options=each.options | unfused(each)) for each in program.operators]
    )


def unfused(operator):
    return {key: "NONE" for key in operator.options if key == "fusedActivationFunction"}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_wrong_conversion_is_not_published_and_the_pass_is_named(project, monkeypatch, precision):
    first, *others = convert.FINISHING
    monkeypatch.setattr(convert, "FINISHING", (first, forget_activations, *others))
    with pytest.raises(UserError, match=r"than the source: its output 'logits'.* after the pass forget_activations\."):
        build(tiny(project, {"a": {"precision": precision}}), "litert")
    assert not (project.root / "artifacts/a").exists()


@pytest.mark.parametrize("integer_only", [False, True])
@pytest.mark.parametrize("fault", ["weights", "zero point"])
def test_a_fault_in_the_integer_operators_is_refused(project, monkeypatch, integer_only, fault):
    if fault == "weights":
        monkeypatch.setattr(quantizing, "stored_weights", lambda *given: stored_weights(*given)[::-1])
    else:
        monkeypatch.setattr(quantizing, "_signed", lambda params: Quantization((params.scale,), 100))
    with pytest.raises(UserError, match=r"model.tflite computes something else .* after the pass quantize\."):
        build(tiny(project, {"a": {"integer_only": integer_only}}), "litert")
    assert not (project.root / "artifacts/a").exists()


def test_the_runtime_is_named_where_every_pass_is_sound(built):
    def run_step(step, *files):
        job = Job.load(*files)
        if step["toolchain"]["name"] == "onnx":
            return convert.main(job)
        return call("tests.litert.inside:save_with_a_faulty_delegate", job, toolchain="litert", cwd=built.root)

    with pytest.raises(UserError, match=r"Every pass is sound: .* XNNPACK does not"):
        built.run_stage("litert@fp32", run_step)


def test_a_uint8_image_a_second_input_and_a_cut(project):
    model = parse(
        """net (int64[1, 2] size, uint8[1, 16, 16, 3] photo) => (float[1, 4, 8, 8] map, float[1, 128, 2] boxes) {
            a = Transpose <perm = [0, 3, 1, 2]> (photo)
            b = Cast <to = 1> (a)
            c = Div(b, full)
            map = Conv <strides = [2, 2]> (c, w)
            d = Reshape(map, rows)
            e = Cast <to = 1> (size)
            boxes = Mul(d, e)
        }""",
        full=np.float32(255),
        w=(4, 3, 2, 2),
        rows=np.array([1, 128, 2]),
    )
    targets = {"whole": {"precision": "fp32"}, "body": {"integer_only": True, "cut": {"outputs": ["map"]}}}
    build(tiny(project, targets, model, inputs={"size": [[20, 30]]}), "litert")
    whole = read(project, "whole")
    assert whole["inputs"] == [("size", [1, 2], "int64"), ("photo", [1, 16, 16, 3], "float32")]
    assert whole["outputs"] == [("map", [1, 8, 8, 4], "float32"), ("boxes", [1, 128, 2], "float32")]
    assert read(project, "body")["outputs"] == [("map", [1, 8, 8, 4], "int8")]
    assert project.metrics("whole")["sqnr_db"] > 100 and project.metrics("body")["sqnr_db"] > 30
    (notice,) = stated_warnings("body", project.metrics("body"))
    assert "must also do the work of tail.onnx" in notice.message and "cut_warning" not in project.metrics("whole")


def test_float_needs_no_images(project):
    build(tiny(project, {"a": {"precision": "fp16"}}, images=None), "litert")
    assert project.read_json("build/litert/a/parity.json")["synthetic"]
    assert project.read_json("artifacts/a/provenance.json")["samples"] is None


def test_an_operator_on_the_cpu_is_called_out(project, capsys):
    model = parse(
        """net (float[1, 3, 16, 16] image) => (float[1, 2, 32, 32] large) {
            [conv] a = Conv(image, w)
            [shuffle] large = DepthToSpace <blocksize = 2> (a)
        }""",
        w=(8, 3, 1, 1),
    )
    build(tiny(project, {"a": {"npu": "ethos-u55-64"}}, model, gates={"a": {"npu_share": {"min": 100}}}), "litert")
    assert project.metrics("a")["npu_share"] == 50
    assert "1 of 2 operators fall back to the CPU" in capsys.readouterr().err
    (notice,) = stated_warnings("a", project.metrics("a"))
    assert "shuffle (DepthToSpace). Vela counts them as free" in notice.message


def test_a_missed_memory_limit_is_an_error(project):
    targets = {
        "tight": {"npu": "ethos-u55-128", "memory_limit": 500},
        "u85": {"npu": "ethos-u85-256", "memory_limit": 9000},
    }
    with pytest.raises(UserError, match=r"needs [\d,]+ bytes of SRAM, and `memory_limit` is 500. Try `optimise: size`"):
        build(tiny(project, targets), "litert", "tight")
    build(project, "litert", "u85", upstream=False)
    assert project.metrics("u85")["sram_bytes"] <= 9000 and project.metrics("u85")["npu_share"] == 100
    assert project.metrics("u85")["dram_bytes"] > 0


def test_a_boards_own_configuration(project):
    board = "[System_Config.Board]\ncore_clock=100e6\naxi0_port=Sram\naxi1_port=Dram\n"
    board += "Sram_clock_scale=1.0\nDram_clock_scale=0.5\n[Memory_Mode.Mine]\n"
    board += "const_mem_area=Axi1\narena_mem_area=Axi0\ncache_mem_area=Axi0\n"
    (project.root / "data/board.ini").write_bytes(board.replace("\n", "\r\n").encode("utf-8-sig"))
    own = {"npu": "ethos-u65-256", "vela_config": "data/board.ini", "system_config": "Board", "memory_mode": "Mine"}
    unfit = {"npu": "ethos-u55-32", "memory_mode": "Dedicated_Sram"}
    build(tiny(project, {"own": own, "typo": own | {"memory_mode": "Mien"}, "unfit": unfit}), "litert", "own")
    assert project.metrics("own")["npu_ms"] == pytest.approx(project.metrics("own")["npu_cycles"] / 100e3, rel=0.01)
    with pytest.raises(UserError, match=r"data/board.ini has no section \[Memory_Mode.Mien\]. Did you mean 'Mine'"):
        build(project, "litert", "typo", upstream=False)
    with pytest.raises(UserError, match=r"Vela cannot compile for ethos-u55-32 .*: Invalid configuration of arena"):
        build(project, "litert", "unfit", upstream=False)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"npu": "ethos-u55-128", "precision": "fp16"}, "`npu` needs `precision: int8`"),
        ({"integer_only": True, "keep_float": ["conv1"]}, "allows no float operator"),
        ({"memory_limit": 1000}, "it needs `npu`"),
        ({"npu": "ethos-u55-128", "system_config": "Ethos_U85_SYS_DRAM_Mid"}, "not a system with an ethos-u55-128"),
        ({"npu": "ethos-u55"}, "ethos-u55-128"),
    ],
)
def test_settings_that_do_not_fit_are_refused(project, target, message):
    with pytest.raises(UserError, match=message):
        tiny(project, {"a": target}).run_stages()


def test_verify_rebuilds_it_and_finds_a_changed_byte(project):
    check_verify(project, "litert", "model.tflite")


def test_a_slower_artifact_is_called_out_with_its_operators(project):
    check_slowest_operators(project, "litert", "CONV_2D")
