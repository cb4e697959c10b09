import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.targets.hailo.emulate import Emulator
from tests.hailo import graphs
from tests.hailo.harness import artifact_files, build, seen_by_sdk

pytestmark = pytest.mark.usefixtures("sdk")

YOLOV5 = {"task": {"type": "detection", "format": "yolov5", "iou_threshold": 0.7}}
YOLOV8 = {"task": {"type": "detection", "format": "yolov8"}}


def config(project):
    return project.read_json("build/hailo/t/optimize/nms.json")


def test_yolov5_gets_its_anchors_from_the_graph_and_is_scored_on_its_detections(project):
    build(project, graphs.yolov5(), YOLOV5, nms={"meta_arch": "yolov5"})

    assert config(project) == {
        "nms_scores_th": 0.25,
        "nms_iou_th": 0.7,
        "image_dims": [32, 48],
        "max_proposals_per_class": 100,
        "background_removal": False,
        "classes": 3,
        "bbox_decoders": [
            {"name": "bbox_decoder_8", "stride": 8, "w": [6, 12], "h": [8, 9], "encoded_layer": "conv1"},
            {"name": "bbox_decoder_16", "stride": 16, "w": [16, 28], "h": [30, 20], "encoded_layer": "conv2"},
        ],
    }
    assert artifact_files(project) == ["head.onnx", "model.alls", "model.hef", "nms.json", "provenance.json"]
    metrics = project.metrics("t")
    assert metrics["agreement"] > 95 and "sqnr_db" not in metrics


def test_given_anchors_are_used_and_show_in_the_score(project):
    nms = {"meta_arch": "yolov5", "anchors": [[64, 90, 99, 70], [2, 2, 3, 3]]}
    build(project, graphs.yolov5(), YOLOV5, nms=nms)

    assert [decoder["w"] for decoder in config(project)["bbox_decoders"]] == [[2, 3], [64, 99]]
    assert project.metrics("t")["agreement"] < 10


@pytest.mark.parametrize("channels", [{"cls": 3, "box": 64}, {"box": 64, "cls": 64}])
def test_yolov8_tells_boxes_from_classes(project, channels):
    build(project, graphs.raw_heads(channels), YOLOV8, "hailo-optimize", cut=None, nms={"meta_arch": "yolov8"})

    layers = {
        port["tensor"]: port["layer"] for port in project.read_json("build/hailo/t/parse/network.json")["outputs"]
    }
    seen = seen_by_sdk(project)["script"]
    assert [(d["stride"], d["reg_layer"], d["cls_layer"]) for d in seen["nms"]["bbox_decoders"]] == [
        (8, layers["box8"], layers["cls8"]),
        (16, layers["box16"], layers["cls16"]),
    ]
    assert seen["sigmoid"] == [layers["cls8"], layers["cls16"]]
    assert (seen["nms"]["classes"], seen["nms"]["regression_length"]) == (channels["cls"], 16)


def test_yolox_gets_no_second_sigmoid(project):
    graph = graphs.raw_heads({"cls": 4, "obj": 1, "box": 4}, sigmoid=("cls", "obj"))
    build(project, graph, YOLOV8, "hailo-optimize", cut=None, nms={"meta_arch": "yolox"})

    assert "sigmoid" not in seen_by_sdk(project)["script"]
    coarse = {"stride": 16, "cls_layer": "conv1", "objectness_layer": "conv2", "reg_layer": "conv3"}
    assert config(project)["bbox_decoders"][1].items() >= coarse.items()


@pytest.mark.parametrize(
    ("nms", "message"),
    [
        ({"meta_arch": "yolov8"}, r"needs two outputs a scale.*gives p16 \[1, 16, 2, 3\]"),
        ({"meta_arch": "yolov5"}, "does not show its anchors.*`nms.anchors`"),
        ({"meta_arch": "yolov5", "anchors": [[1, 2]]}, "has 2 scales, and there are anchors for 1"),
        ({"meta_arch": "yolov5", "anchors": [[1, 2] * 3] * 2}, r"anchors x \(5 \+ classes\)"),
    ],
)
def test_nms_that_does_not_fit_the_network(project, nms, message):
    with pytest.raises(UserError, match=message):
        build(project, graphs.raw_heads({"p": 16}), YOLOV5, cut=None, nms=nms)


def test_detections_come_from_classes_by_five_by_boxes():
    sample = np.zeros((3, 5, 4), np.float32)
    sample[2, :, 0] = [0.25, 0.125, 0.75, 0.5, 0.5]
    provenance = {"hailo": {"nms": True, "inputs": [], "outputs": None}, "preprocess": {"size": [100, 200]}}
    boxes, scores, classes = Emulator(None, provenance, None, 1)._from_chip([sample]).values()
    assert (boxes.tolist(), scores.tolist(), classes.tolist()) == ([[25, 25, 100, 75]], [0.5], [2])
