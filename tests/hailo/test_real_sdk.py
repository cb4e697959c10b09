"""Confirms the integration against Hailo's real compiler, for whoever owns it:

EDGEKILN_HAILO_WHEEL=WHEEL pytest -m slow tests/hailo/test_real_sdk.py
"""

import os
from pathlib import Path

import onnx
import pytest

from edgekiln.toolchain.sdk import SdkWheel
from tests.hailo import graphs
from tests.hailo.harness import IMAGENET, provenance, sdk_setting
from tests.support import models

WHEEL = os.environ.get("EDGEKILN_HAILO_WHEEL")


@pytest.mark.slow
@pytest.mark.pipeline
@pytest.mark.skipif(not WHEEL, reason="EDGEKILN_HAILO_WHEEL names no wheel")
def test_the_real_compiler(project):
    wheel = Path(WHEEL).expanduser()
    sdk = sdk_setting(project.root / project.link(f"vendor/{wheel.name}", wheel))
    version = SdkWheel.read(wheel).version
    is_for_hailo8 = version.major < 5
    common = {"arch": "hailo8l" if is_for_hailo8 else "hailo10h", "sdk": sdk}
    images = {"images": project.add_images("data/train", 64), "holdout": project.add_images("data/val", 16, seed=1)}
    classifier = {"onnx": project.add_model("data/classifier.onnx", models.classifier(32)), "preprocess": IMAGENET}
    detector = {"onnx": project.add_model("data/detector.onnx", graphs.yolov5())}
    detector["task"] = {"type": "detection", "format": "yolov5", "iou_threshold": 0.7}
    (project.root / "data/seeded.alls").write_text("set_seed(seed=5)\n")
    seeded = common | {"model": "classifier", "script": "data/seeded.alls"}
    project.write_params(
        {
            "models": {"classifier": classifier | images, "detector": detector | images},
            "hailo": {
                "whole": common | {"model": "classifier", "compiler_optimization_level": 1},
                "middle": common | {"model": "classifier", "cut": {"inputs": ["conv2"], "outputs": ["relu2"]}},
                "seeded": seeded,
                "seeded-again": seeded,
                "tail": common | {"model": "detector", "hailo_onnx": is_for_hailo8},
                "nms": common | {"model": "detector", "nms": {"meta_arch": "yolov5"}},
            },
        }
    )
    project.init_dvc()
    project.edgekiln("toolchain", "lock", sdk["wheel"])
    project.repro()

    # A wrong layout, order or normalization scores under 15 dB.
    assert min(project.metrics(name)["sqnr_db"] for name in ("whole", "middle", "tail")) > 20
    assert project.metrics("nms")["agreement"] > 80
    assert project.metrics("seeded")["sqnr_db"] == project.metrics("seeded-again")["sqnr_db"] > 20
    assert provenance(project, "whole")["hailo"]["sdk_version"] == str(version)
    if is_for_hailo8:
        graph = onnx.load(project.root / "artifacts/tail/model.onnx").graph
        assert [value.name for value in (*graph.input, *graph.output)] == ["image", "rows"]
