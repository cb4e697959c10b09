"""The default INT8 artifact of each real model, in all three runtimes: its score, its size and its verdict.

The floors are fixed figures. No kernel saturates, so they hold with and without VNNI. Each LiteRT and OpenVINO stage
also proves the model's float32 conversion.
"""

import json

import pytest

from stages.lib.graph import io
from stages.targets.quantize.optimizer_check import can_saturate
from tests.coreml.building import run_stage, step_in_its_toolchain
from tests.support.zoo import FLOAT_SCORES, add_zoo_model, model_path

pytestmark = [pytest.mark.zoo, pytest.mark.pipeline, pytest.mark.accuracy]

SECTIONS = {"quantize": "evaluate", "litert": "evaluate-litert", "openvino": "evaluate-openvino"}
# The metric, its floor, and the largest size as a share of float's. The slowest models come first.
FLOORS = {
    "yolov5n_seg_640": ("mask_map", 25.18, 0.4),
    "yolo11n_pose_640": ("keypoint_map", 50.73, 0.4),
    "realesr_animevideov3_x4_128": ("psnr_db", 43.0, 0.4),
    "efficientnet_lite0_224": ("top1", 85.3, 0.4),
    "yolov5n_raw_416": ("map", 27.30, 0.4),
    "deimv2_atto_opset18_raw": ("map", 25.31, 0.4),
    "deimv2_atto_opset18": ("map", 25.31, 0.4),
    "yolox_nano": ("map", 28.42, 0.4),
    "yolov5n_320": ("map", 24.18, 0.4),
    "nanodet_m_320": ("map", 21.87, 0.4),
    "picodet_s_320": ("map", 29.35, 0.4),
    "deeplab_v3_257": ("miou", 32.59, 0.4),
    "lytnet_320x240": ("psnr_db", 30.0, 0.6),
    "mobilenetv3_small_224": ("top1", 75.26, 0.4),
    "simplepose_nano_256x192": ("keypoint_map", 51.42, 0.4),
    "reid_retail_0288": ("cosine", 0.99, 0.55),
    "espcn_x3_224": ("psnr_db", 50.0, 0.4),
    "ultraface_rfb320": ("sqnr_db", 15.0, 0.4),
    "selfie_seg_144x256": ("miou", 60.90, 0.45),
    "mobilenetv1_025_128": ("top1", 46.26, 0.4),
}


def evaluate_with_memo(project, stage, name):
    """As in a build, the float model runs on the holdout only once."""
    memo, file = project.root / "build/memo", f"build/config/{stage}/{name}.json"
    job = project.read_json(file) | {"kept_memo": str(memo), "memo_bytes": 4_000_000_000}
    (project.root / file).write_text(json.dumps(job))

    def run_step(step, job_file, scratch):
        step_in_its_toolchain(step, job_file, scratch)
        if (scratch / "memo").is_dir():
            (scratch / "memo").rename(memo)

    project.run_stage(f"{stage}@{name}", run_step)


@pytest.mark.parametrize("name", FLOORS)
def test_the_default_recipe_holds_its_score_and_passes(project, name):
    metric, floor, share = FLOORS[name]
    targets = {section: {section: {"model": "m"}} for section in SECTIONS}
    project.write_params({"models": {"m": add_zoo_model(project, name, samples=64)}, **targets})
    project.run_stages("plan@m", "prepare@m", "calibrate@m")
    missed = []
    for section, evaluate in SECTIONS.items():
        run_stage(project, f"{section}@{section}")
        evaluate_with_memo(project, evaluate, section)
        metrics, verdict = project.metrics(section), project.verdict(section)
        size = metrics["size_bytes"] / model_path(name).stat().st_size
        print(f"{name} {section}: {metrics[metric]} {metric}, {size:.3f} of float's size, {metrics}")
        missed += [(section, metric, metrics[metric])] * (metrics[metric] < floor)
        missed += [(section, "size", size)] * (size > share)
        missed += [(section, verdict.notices)] * (not verdict.passed)
    assert not missed
    assert not can_saturate(io.load(project.root / "artifacts/quantize/model.onnx"))
    if name in FLOAT_SCORES:
        assert metrics[f"float_{metric}"] == pytest.approx(FLOAT_SCORES[name], abs=0.5)
