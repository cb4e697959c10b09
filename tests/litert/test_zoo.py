"""The example, on real models."""

import pytest

from tests.examples.test_examples import add_coco, use_example
from tests.litert.building import inside
from tests.support.converted import build

pytestmark = [pytest.mark.pipeline, pytest.mark.zoo]


def test_the_ethos_u_example_runs_wholly_on_the_npu(project, zoo):
    use_example(project, "ethos-u")
    project.link("data/efficientnet_lite0.onnx", zoo / "models/efficientnet_lite0_224.onnx")
    project.link("data/yolov5n.onnx", zoo / "models/yolov5n_320.onnx")
    add_coco(project, zoo, 8, 16)
    build(project, "litert")
    for name in ("efficientnet-u55", "yolo-u55"):
        print(name, project.metrics(name))
        assert project.metrics(name)["npu_share"] == 100
        assert inside("read", project.root / f"artifacts/{name}/model_vela.tflite")["operators"] == ["ethos-u"]
        assert project.verdict(name).passed and len(project.verdict(name).gates) >= 3
