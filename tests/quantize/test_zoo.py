"""The default recipe's score on each real model. No kernel saturates, so these hold with and without VNNI."""

import pytest

from stages.lib.graph import io
from stages.lib.graph.saturation import can_saturate
from tests.quantize.building import artifact
from tests.support.zoo import add_zoo_model, model_path

pytestmark = pytest.mark.zoo

ACCURACY, SLOW = pytest.mark.accuracy, pytest.mark.slow
# The metric, its floor, the largest size as a share of float's, and when it is run.
FLOORS = {
    "deimv2_atto_opset18_raw": ("map", 25.31, 0.4, ()),
    "yolox_nano": ("map", 28.42, 0.4, ()),
    "mobilenetv1_025_128": ("top1", 46.26, 0.4, ()),
    "deimv2_atto_opset18": ("map", 25.31, 0.4, ACCURACY),
    "yolov5n_320": ("map", 24.18, 0.4, ACCURACY),
    "nanodet_m_320": ("map", 21.87, 0.4, ACCURACY),
    "picodet_s_320": ("map", 29.35, 0.4, ACCURACY),
    "mobilenetv3_small_224": ("top1", 75.26, 0.4, ACCURACY),
    "simplepose_nano_256x192": ("keypoint_map", 51.42, 0.4, ACCURACY),
    "deeplab_v3_257": ("miou", 32.59, 0.4, ACCURACY),
    "selfie_seg_144x256": ("miou", 60.90, 0.45, ACCURACY),
    "reid_retail_0288": ("cosine", 0.99, 0.55, ACCURACY),
    "espcn_x3_224": ("psnr_db", 50.0, 0.4, ACCURACY),
    "yolov5n_raw_416": ("map", 27.30, 0.4, SLOW),
    "yolov5n_seg_640": ("mask_map", 25.18, 0.4, SLOW),
    "yolo11n_pose_640": ("keypoint_map", 50.73, 0.4, SLOW),
    "efficientnet_lite0_224": ("top1", 84.02, 0.4, SLOW),
    "realesr_animevideov3_x4_128": ("psnr_db", 43.0, 0.4, SLOW),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=row[-1]) for name, row in FLOORS.items()])
def test_the_default_recipe_holds_its_score_and_passes(project, name):
    metric, floor, share, _ = FLOORS[name]
    project.write_params({"models": {"m": add_zoo_model(project, name, samples=64)}, "quantize": {"t": {"model": "m"}}})
    project.build()
    print(name, metrics := project.metrics("t"))
    assert metrics[metric] >= floor
    assert project.verdict("t").passed, project.verdict("t").notices
    assert metrics["size_bytes"] <= share * model_path(name).stat().st_size
    assert not can_saturate(io.load(artifact(project, "t")))
