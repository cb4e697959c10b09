"""`nms`: the package decodes its own outputs, and ends in Apple's NMS stage."""

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import make_task
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.runtime import Session
from stages.tasks.detection.graph_decoder import GraphDecoder
from tests.coreml import building
from tests.coreml.building import build, package_of, run_stage, tiny_project
from tests.coreml.toolchains import TOOLCHAINS, call
from tests.hailo import graphs
from tests.support.models import parse
from tests.support.zoo import add_zoo_model

SIZE = (32, 48)
ANCHORS = [[6, 8, 12, 9], [16, 30, 28, 20]]
LOGITS, SCORES, PIXELS, LABELS = (-3, 3), (0, 1), (0, 32), (0, 3)
# The task, and each output's shape and range. Strides of 8 and 16 give 24 and 6 cells.
LAYOUTS = [
    ({"format": "yolov5"}, {"y": ((1, 30, 8), SCORES)}),
    ({"format": "yolov5", "box_frame": [1, 1]}, {"y": ((1, 30, 6), SCORES), "raw": ((1, 2, 4, 6, 6), LOGITS)}),
    ({"format": "yolov8", "box_frame": [1, 1]}, {"y": ((1, 7, 30), SCORES)}),
    ({"format": "yolox"}, {"y": ((1, 30, 8), SCORES)}),
    ({"format": "heads", "anchors": ANCHORS}, {"a": ((1, 16, 4, 6), LOGITS), "b": ((1, 16, 2, 3), LOGITS)}),
    ({"format": "heads", "anchors": ANCHORS[:1], "style": "v4"}, {"a": ((1, 4, 6, 16), LOGITS)}),
    ({"format": "heads", "anchors": ANCHORS[:1], "scale_xy": 1.2}, {"a": ((1, 2, 4, 6, 8), LOGITS)}),
    ({"format": "gfl"}, {"a": ((1, 67, 4, 6), LOGITS), "b": ((1, 67, 2, 3), LOGITS)}),
    ({"format": "gfl"}, {"a": ((1, 4, 6, 65), LOGITS)}),
    ({"format": "gfl", "scores_first": True, "bins": 8, "cell_offset": 0}, {"a": ((1, 30, 35), SCORES)}),
    ({"format": "gfl", "strides": [8]}, {"cls": ((1, 24, 3), SCORES), "dis": ((1, 24, 32), LOGITS)}),
    ({"format": "gfl"}, {"box": ((1, 64, 30), LOGITS), "cls": ((1, 1, 30), LOGITS)}),
    ({"format": "detr"}, {"logits": ((1, 9, 3), LOGITS), "boxes": ((1, 9, 4), SCORES)}),
    (
        {"format": "detr", "activation": "softmax", "columns": ["y0", "x0", "y1", "x1"]},
        {"boxes": ((1, 9, 4), SCORES), "logits": ((1, 9, 5), LOGITS)},
    ),
    ({"format": "detr", "background": "first"}, {"logits": ((1, 9, 3), LOGITS), "boxes": ((1, 9, 4), SCORES)}),
    ({"format": "ssd"}, {"scores": ((1, 9, 3), SCORES), "boxes": ((1, 9, 4), SCORES)}),
    ({"format": "ssd", "background": "last"}, {"scores": ((1, 9, 3), LOGITS), "boxes": ((1, 9, 4), SCORES)}),
    ({"format": "yolov8", "background": "first"}, {"y": ((1, 7, 30), SCORES)}),
    ({"format": "boxes", "background": "first"}, {"y": ((1, 9, 6), LABELS)}),
    ({"format": "boxes"}, {"y": ((1, 9, 6), LABELS)}),
    ({"format": "boxes", "columns": ["score", "x0", "y0", "w", "h"]}, {"y": ((1, 9, 5), PIXELS)}),
    ({"format": "boxes"}, {"labels": ((1, 9), LABELS), "boxes": ((1, 9, 4), PIXELS), "scores": ((1, 9), SCORES)}),
]
YOLOV5 = {"type": "detection", "format": "yolov5", "iou_threshold": 0.7}
NAMES = ["cat", "dog", "fox"]


def decoded_in_a_graph(task, layout):
    """The decoder, the outputs that it read, and its boxes, scores and labels."""
    random = np.random.default_rng(0)
    outputs = {name: random.uniform(*bounds, shape).astype("f4") for name, (shape, bounds) in layout.items()}
    inputs, results = (", ".join(f"float{list(x.shape)} {p}{n}" for n, x in outputs.items()) for p in ("in_", ""))
    nodes = " ".join(f"{name} = Identity(in_{name})" for name in outputs)
    model = ir.from_proto(parse(f"g ({inputs}) => ({results}) {{ {nodes} }}"))
    decoder = GraphDecoder(make_task({"type": "detection"} | task), SIZE, Builder(Editor(model), label="d"), outputs)
    found = decoder.decode()
    session = Session(model, fetch=[found.boxes.name, found.scores.name, found.labels.name])
    return decoder, outputs, list(session.run({f"in_{name}": array for name, array in outputs.items()}).values())


@pytest.mark.parametrize(("task", "layout"), LAYOUTS)
def test_the_graph_decodes_each_layout_as_scoring_does_and_the_check_sees_a_difference(task, layout):
    decoder, outputs, (boxes, scores, labels) = decoded_in_a_graph(task, layout)
    decoder.check(outputs, boxes, scores, labels)
    for wrong in (
        (boxes[:, [1, 0, 2, 3]], scores, labels),
        (boxes, scores * 0.99, labels),
        (boxes, scores, labels + 1),
    ):
        with pytest.raises(UserError, match="gives other boxes than scoring does"):
            decoder.check(outputs, *wrong)


@pytest.mark.pipeline
@pytest.mark.parametrize("toolchain", [TOOLCHAINS[0], pytest.param(TOOLCHAINS[1], marks=pytest.mark.slow)])
def test_the_package_is_a_valid_pipeline_and_is_scored_on_its_own_boxes(project, monkeypatch, toolchain):
    target = {"nms": {"score_threshold": 0.2}, "classes": NAMES, "toolchain": toolchain}
    build(tiny_project(project, {"a": target}, graphs.yolov5(), task=YOLOV5))

    assert sorted(path.name for path in (project.root / "artifacts/a").iterdir()) == [
        "model.mlpackage",
        "provenance.json",
    ]
    described, stage = call("describe", package_of(project, "a")), call("validated_nms", package_of(project, "a"))
    assert [list(each["type"]) for each in described["input"]] == [["imageType"]]
    assert [each["name"] for each in described["output"]] == ["confidence", "coordinates"]
    assert (stage["confidenceThreshold"], stage["iouThreshold"], stage["pickTop"]) == (0.2, 0.7, {"perClass": True})
    assert stage["stringClassLabels"]["vector"][:4] == [*NAMES, "unused 3"]
    on_linux = project.metrics("a")
    assert on_linux["agreement"] > 97 and "sqnr_db" not in on_linux

    monkeypatch.setattr(building, "call", lambda _, job, **options: call("predict_as_on_macos", job, **options))
    run_stage(project, "evaluate-coreml@a")
    assert project.metrics("a") == on_linux | {"runtime": "coreml"}
    monkeypatch.undo()
    call("set_score_threshold", package_of(project, "a"), 1.0)
    run_stage(project, "evaluate-coreml@a")
    assert project.metrics("a")["agreement"] == 0


@pytest.mark.pipeline
def test_the_stage_suppresses_within_a_class_and_from_the_best_box_down():
    boxes = np.float32([[0.5, 0.5, 0.2, 0.2], [0.52, 0.5, 0.2, 0.2], [0.5, 0.5, 0.2, 0.2], [0.55, 0.5, 0.2, 0.2]])
    boxes = np.vstack([boxes, [[0.1, 0.1, 0.1, 0.1]]])
    confidence = np.float32([[0.9, 0], [0.8, 0], [0, 0.5], [0.7, 0], [0.2, 0]])
    # The second overlaps the first by 0.82. The fourth overlaps the first by 0.6, and the dropped second by 0.74.
    kept = call("suppress", confidence, boxes)
    np.testing.assert_array_equal(kept["confidence"], confidence[[0, 3, 2]])
    np.testing.assert_array_equal(kept["coordinates"], boxes[[0, 3, 2]])


def test_only_what_shapes_the_package_is_in_its_job(project):
    def job(nms, **task):
        tiny_project(project, {"a": {"nms": nms}}, graphs.yolov5(), task=YOLOV5 | task).run_stages()
        return project.read_json("build/config/coreml/a.json")

    first = job({})
    assert job({}, score_threshold=0.1, iou_threshold=0.5, max_detections=5) == first
    assert first not in (job({"score_threshold": 0.1}), job({}, format="yolox"), job({}, classes=NAMES))
    assert not any("tasks/detection" in file for file in job(None)["code"]["files"])


@pytest.mark.parametrize(
    ("target", "task", "message"),
    [
        ({}, {"type": "tensors"}, "must be `detection`"),
        ({"cut": {"outputs": "auto"}}, YOLOV5, "Remove `cut.outputs`"),
        ({"classes": ["cat"]}, YOLOV5, "has 1 names, and the model scores 3 classes"),
        ({}, YOLOV5 | {"format": "detr"}, "Format detr expects"),
        ({"rename": {"image": "confidence"}}, YOLOV5, "`nms` names its outputs"),
    ],
)
def test_a_mistake_gets_a_message(project, target, task, message):
    with pytest.raises(UserError, match=message):
        build(tiny_project(project, {"a": {"nms": {}} | target}, graphs.yolov5(), task=task))


@pytest.mark.slow
@pytest.mark.pipeline
@pytest.mark.parametrize(
    "name",
    ["yolov5n_320", "yolov5n_raw_416", "yolox_nano", "nanodet_m_320", "deimv2_atto_opset18_raw", "deimv2_atto_opset18"],
)
def test_a_real_detector_keeps_its_map(project, zoo, name):
    model = add_zoo_model(project, name, samples=2, holdout_samples=16)
    has_no_nms = name.startswith("deim")
    nms = {"score_threshold": 0.01, "iou_threshold": 1 if has_no_nms else 0.6}
    target = {"model": "m", "nms": nms, "classes": [f"class {index}" for index in range(80)]}
    project.write_params({"models": {"m": model}, "coreml": {"a": target}})
    build(project)

    metrics = project.metrics("a")
    print(name, {key: metrics[key] for key in ("map", "float_map", "agreement")})
    assert metrics["agreement"] > 90 and metrics["float_map"] - metrics["map"] < 2
