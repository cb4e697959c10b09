"""The default INT8 artifact of each real model, in all three runtimes: its score, its size and its verdict.

The floors are fixed figures. No kernel saturates, so they hold with and without VNNI. Each LiteRT and OpenVINO stage
also proves the model's float32 conversion.
"""

import json
from typing import NamedTuple

import pytest

from stages.lib.graph import io
from stages.targets.quantize.optimizer_check import can_saturate
from tests.coreml.building import run_stage, step_in_its_toolchain
from tests.support.zoo import FLOAT_SCORES, add_zoo_model, model_path

pytestmark = [pytest.mark.zoo, pytest.mark.pipeline, pytest.mark.accuracy]

SECTIONS = {"quantize": "evaluate", "litert": "evaluate-litert", "openvino": "evaluate-openvino"}


class Case(NamedTuple):
    name: str
    metric: str
    floor: float
    size: float = 0.4
    """The largest size, as a share of float's."""
    samples: int = 64
    holdout_samples: int = 1000


# The three heaviest take several minutes each at full size, so CI has them on fewer images, with floors for those.
CASES = [
    Case("yolov5n_seg_640", "mask_map", 0, samples=16, holdout_samples=80),
    Case("yolo11n_pose_640", "keypoint_map", 0, samples=16, holdout_samples=80),
    Case("realesr_animevideov3_x4_128", "psnr_db", 43.0, samples=16, holdout_samples=10),
    Case("efficientnet_lite0_224", "top1", 85.3),
    Case("yolov5n_raw_416", "map", 27.30),
    Case("deimv2_atto_opset18_raw", "map", 25.31),
    Case("deimv2_atto_opset18", "map", 25.31),
    Case("yolox_nano", "map", 28.42),
    Case("yolov5n_320", "map", 24.18),
    Case("nanodet_m_320", "map", 21.87),
    Case("picodet_s_320", "map", 29.35),
    Case("deeplab_v3_257", "miou", 32.59),
    Case("lytnet_320x240", "psnr_db", 30.0, size=0.6, samples=16, holdout_samples=10),
    Case("mobilenetv3_small_224", "top1", 75.26),
    Case("simplepose_nano_256x192", "keypoint_map", 51.42),
    Case("reid_retail_0288", "cosine", 0.99, size=0.55),
    Case("espcn_x3_224", "psnr_db", 50.0),
    Case("ultraface_rfb320", "sqnr_db", 15.0),
    Case("selfie_seg_144x256", "miou", 60.90, size=0.45),
    Case("mobilenetv1_025_128", "top1", 46.26),
]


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


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_default_recipe_holds_its_score_and_passes(project, case):
    name, metric, floor, share = case[:4]
    model = add_zoo_model(project, name, samples=case.samples, holdout_samples=case.holdout_samples)
    targets = {section: {section: {"model": "m"}} for section in SECTIONS}
    project.write_params({"models": {"m": model}, **targets})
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
    if name in FLOAT_SCORES and case.holdout_samples == 1000:
        assert metrics[f"float_{metric}"] == pytest.approx(FLOAT_SCORES[name], abs=0.5)
