"""The default INT8 artifact of each real model, in all three runtimes: its score, its size and its verdict.

The floors are fixed figures. On a whole holdout they lie about 2% or half a point under float. They hold with and
without VNNI, since no kernel saturates. Each LiteRT and OpenVINO stage also proves the model's float32 conversion.
"""

import json
import shutil
from typing import NamedTuple

import pytest

from stages.lib.graph import io
from stages.targets.quantize.optimizer_check import can_saturate
from tests.coreml.building import run_stage, step_in_its_toolchain
from tests.support.converted import SECTIONS
from tests.support.zoo import FLOAT_SCORES, add_zoo_model, model_path

pytestmark = [pytest.mark.zoo, pytest.mark.pipeline]


class Case(NamedTuple):
    name: str
    metric: str
    floor: float
    sizes: tuple[float, float, float] = (0.4, 0.4, 0.4)
    """The largest size of the file in each of `SECTIONS`, as a share of the float ONNX file's."""
    samples: int = 64
    holdout_samples: int | None = None
    openvino_samples: int | None = None
    """In place of `samples`, for that runtime."""


# These two take a third as long as all the rest, so CI has them on fewer images, with floors for those images.
HEAVIEST = [
    Case("yolo11n_pose_640", "keypoint_map", 50.73),
    Case("realesr_animevideov3_x4_128", "psnr_db", 43.0),
]
CASES = [
    Case("yolov5n_seg_640", "mask_map", 25.18),
    # With 20 calibration images, OpenVINO's file is over its size limit.
    Case("yolo11n_pose_640", "keypoint_map", 51.0, samples=20, holdout_samples=50, openvino_samples=64),
    Case("realesr_animevideov3_x4_128", "psnr_db", 43.8, samples=6, holdout_samples=6),
    Case("efficientnet_lite0_224", "top1", 84.77),
    Case("yolox_nano", "map", 28.42, sizes=(0.4, 0.4, 0.5)),
    Case("deeplab_v3_257", "miou", 32.59, sizes=(0.4, 0.4, 0.45)),
    Case("yolov5n_raw_416", "map", 27.30),
    Case("picodet_s_320", "map", 29.35, sizes=(0.4, 0.4, 0.6)),
    Case("lytnet_320x240", "psnr_db", 37.0, sizes=(0.55, 0.4, 1.1), samples=6, holdout_samples=6),
    Case("deimv2_atto_opset18_raw", "map", 25.31, sizes=(0.4, 0.45, 0.75)),
    Case("deimv2_atto_opset18", "map", 25.31, sizes=(0.4, 0.55, 0.75)),
    Case("yolov5n_320", "map", 24.18),
    Case("nanodet_m_320", "map", 21.87),
    Case("mobilenetv3_small_224", "top1", 75.26),
    Case("espcn_x3_224", "psnr_db", 50.0),
    Case("simplepose_nano_256x192", "keypoint_map", 51.42, sizes=(0.4, 0.4, 0.45)),
    Case("reid_retail_0288", "cosine", 0.99, sizes=(0.5, 0.55, 1.45)),
    Case("ultraface_rfb320", "sqnr_db", 45.0, sizes=(0.4, 0.55, 0.65)),
    Case("selfie_seg_144x256", "miou", 60.90, sizes=(0.45, 0.55, 1.2)),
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


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=case.name, marks=pytest.mark.accuracy) for case in CASES),
        *(pytest.param(case, id=f"{case.name}-whole", marks=pytest.mark.slow) for case in HEAVIEST),
    ],
)
def test_the_default_recipe_holds_its_score_and_passes(project, case):
    targets = {section: {section: {"model": "m"}} for section in SECTIONS}
    model = add_zoo_model(project, case.name, samples=case.samples, holdout_samples=case.holdout_samples)
    models = {"m": model}
    if case.openvino_samples:
        models["other"] = model | {"samples": case.openvino_samples}
        targets["openvino"]["openvino"]["model"] = "other"
    project.write_params({"models": models, **targets})
    project.run_stages(*(f"{stage}@{name}" for name in models for stage in ("plan", "prepare", "calibrate")))
    missed = []
    for (section, evaluate), size in zip(SECTIONS.items(), case.sizes, strict=True):
        run_stage(project, f"{section}@{section}")
        evaluate_with_memo(project, evaluate, section)
        print(case.name, section, metrics := project.metrics(section))
        if metrics[case.metric] < case.floor:
            missed.append((section, metrics[case.metric]))
        if metrics["size_bytes"] > size * model_path(case.name).stat().st_size:
            missed.append((section, "size_bytes", metrics["size_bytes"]))
        missed += [each for each in project.verdict(section).notices if each.fails]
    shutil.rmtree(project.root / "build/memo")
    assert not missed
    assert not can_saturate(io.load(project.root / "artifacts/quantize/model.onnx"))
    if case.name in FLOAT_SCORES and not case.holdout_samples:
        assert metrics[f"float_{case.metric}"] == pytest.approx(FLOAT_SCORES[case.name], abs=0.5)
