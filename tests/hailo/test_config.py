"""The `hailo` section, and the pre-flight."""

import onnx_ir as ir
import pytest

from stages.lib.declare.errors import UserError
from stages.targets.hailo.preflight import preflight
from stages.targets.hailo.settings import levels_short_of_images
from tests.hailo.harness import set_up
from tests.support import models

HAILO_STAGES = ("hailo-parse", "hailo-optimize", "hailo-compile", "evaluate-hailo")


def jobs(project, model=None, **target):
    set_up(project, model=model, images=1, **target)
    project.run_stages()
    return {stage: project.read_json(f"build/config/{stage}/t.json") for stage in HAILO_STAGES}


@pytest.mark.parametrize(
    ("change", "first"),
    [
        ({"cut": {"outputs": ["conv2"]}}, "hailo-parse"),
        ({"sdk": {"wheel": "vendor/a.whl", "sha256": "a" * 64}}, "hailo-parse"),
        ({"model": {"preprocess": {"std": 128}}}, "hailo-optimize"),
        ({"optimization_level": 0}, "hailo-optimize"),
        ({"compiler_optimization_level": "max"}, "hailo-compile"),
        ({"compile_commands": ["allocator_param(timeout=60)"]}, "hailo-compile"),
        ({"hailo_onnx": True}, "hailo-compile"),
        ({"holdout_samples": 3}, "evaluate-hailo"),
        ({"model": {"task": {"type": "classification"}}}, "evaluate-hailo"),
        ({"cut": {"outputs": "auto"}, "optimization_level": 1, "arch": "Hailo-8"}, None),
    ],
)
def test_a_setting_reaches_no_stage_before_its_own(project, change, first):
    before, after = jobs(project), jobs(project, **change)
    assert next((stage for stage in HAILO_STAGES if before[stage] != after[stage]), None) == first


@pytest.mark.parametrize(
    ("arch", "toolchain"), [("hailo8r", "hailo8"), ("hailo15h", "hailo10"), ("hailo20x", "hailo10")]
)
def test_the_chip_chooses_the_toolchain_and_only_two_steps_get_the_gpu(project, arch, toolchain):
    steps = [step for job in jobs(project, arch=arch, gpu=True).values() for step in job["steps"]]
    assert {step["toolchain"]["name"] for step in steps if "sdk" in step["toolchain"]} == {toolchain}
    with_gpu = [step["module"] for step in steps if step["toolchain"].get("gpu")]
    assert with_gpu == ["stages.targets.hailo.optimize", "stages.targets.hailo.emulate"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arch": "halio8l"}, "not a Hailo chip. Did you mean 'hailo8l'"),
        ({"arch": "hailo10"}, "not a Hailo chip. Did you mean 'hailo10[hp]'"),
        ({"arch": "hailo10h", "hailo_onnx": True}, "only hailo8 and hailo8l, not hailo10h"),
        ({"sdk": {"wheel": "data/sdk.whl"}}, "not a .whl file under vendor/"),
        ({"sdk": {"wheel": "vendor/../../sdk.whl"}}, "not a path inside the project"),
        ({"sdk": {"sha256": "abc"}}, "64 hexadecimal digits"),
        ({"sdk": {"image": "hailo8_ai_sw_suite_2025-10:1"}}, "docker image inspect"),
        ({"sdk": {"image": "a" * 64, "wheel": "vendor/a.whl"}}, "already holds a compiler"),
        ({"optimization_level": 4}, "level 4 needs at least 1024 images"),
        ({"compiler_optimization_level": True}, "0, 1, 2 or `max`"),
        ({"compile_commands": ["resources_param(a=1", "b=2)"]}, "not a whole command. Put quotes"),
        ({"compile_commands": ["quantization_param(conv1, precision_mode=a16_w16)"]}, "belongs in the `script` file"),
        ({"nms": {"meta_arch": "yolov8"}}, "must be `detection`"),
        ({"nms": {"meta_arch": "yolov8", "anchors": [[1, 2]]}}, "has no anchors"),
        ({"nms": {"meta_arch": "yolov5", "anchors": [[1, 2, 3]]}}, "must be even"),
        ({"model": {"images": None}}, "calibrates on real images"),
    ],
)
def test_mistakes_are_found_before_any_work(project, settings, message):
    with pytest.raises(UserError, match=message):
        jobs(project, **settings)


def test_nms_in_a_hailo_onnx_is_warned_of(project, capfd):
    jobs(project, {"task": {"type": "detection", "format": "yolov8"}}, nms={"meta_arch": "yolov8"}, hailo_onnx=True)
    assert "may not fit the HEF's detections" in capfd.readouterr().err


def test_a_folder_of_images_is_held_against_the_levels():
    few, levels = levels_short_of_images(8)
    assert "Use at least 64" in few and "levels up to 1; 2 needs 256" in levels
    assert levels_short_of_images(256) == ["256 images allow optimization levels up to 3; 4 needs 1024."]
    assert levels_short_of_images(1024) == []


def checked(text, opset=17, toolchain="hailo8"):
    model = ir.from_proto(models.parse(text, opset))
    return preflight(model, toolchain)


def test_a_plain_network_passes_the_preflight():
    assert checked("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Relu(x) }") == ([], [])


def test_the_preflight_names_each_fault():
    errors, warnings = checked(
        """g (float[1, 3, H, 8] x, float s) => (y) {
            [a] a = Cos(x)
            [b] b = Softmax(a)
            [c] c = QuantizeLinear(b, s)
            [d] y = NonZero(c)
        }"""
    )
    assert errors[0].startswith("QuantizeLinear (c)") and "these are open: x [1,3,H,8]" in errors[1]
    assert "NonZero (the compiler rejects it): d" in errors[2]
    assert "some patterns: Softmax (b)" in warnings[0] and "not known to compile: Cos (a)" in warnings[1]


def test_a_rejected_op_at_the_input_is_left_to_the_head():
    errors, _ = checked("g (float[1, 3] x, int64[1, 3] i) => (y) { [a] a = GatherElements(x, i) [y] y = Relu(a) }")
    assert '`cut: {inputs: ["a"]}` leaves them out' in errors[-1]


def test_the_newest_opset_depends_on_the_toolchain():
    text = "g (float[1, 3] x) => (float[1, 3] y) { y = Relu(x) }"
    assert "the opset is 18" in checked(text, 18)[1][0]
    assert checked(text, 18, "hailo10") == ([], [])
