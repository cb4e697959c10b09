"""Each example's params.yaml, unchanged, from the model to the report."""

import json
import runpy
import shutil

import numpy as np
import onnx
import pytest

from stages.lib.graph.runtime import Session
from tests.support.models import parse
from tests.support.project import REPOSITORY


def use_example(project, name):
    shutil.copy(REPOSITORY / "examples" / name / "params.yaml", project.root)


def add_coco(project, zoo, train, val):
    for folder, count in (("train", train), ("val", val)):
        for image in sorted((zoo / f"data/coco_{folder}/images").iterdir())[:count]:
            project.link(f"data/{folder}/{image.name}", image)
    project.link("data/instances.json", zoo / "data/coco_val/instances.json")


def finish(project, target="yolo-int8"):
    project.build(skip=())
    project.run_stages("report")
    assert target in (project.root / "report/index.html").read_text()
    return project.verdict(target)


def operators(project):
    """Each node of the artifact, and whether it reads a dequantized weight or writes to a quantizer."""
    graph = onnx.load(project.root / "artifacts/yolo-int8/model.onnx").graph
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return [(node.op_type, bool(node.input) and set(node.input[:2]) <= dequantized) for node in graph.node]


@pytest.mark.parametrize(("train", "val"), [(24, 16), pytest.param(None, None, marks=pytest.mark.slow)])
def test_raw_head_yolo(project, zoo, capsys, train, val):
    use_example(project, "yolo-raw-heads")
    project.link("data/yolo.onnx", zoo / "models/yolov5n_raw_416.onnx")
    add_coco(project, zoo, train, val)
    (project.root / "data/train/broken.jpg").write_bytes(b"\xff\xd8 not a photo")

    project.run_stages()
    assert "slow on x86" in capsys.readouterr().err
    checked = finish(project)
    print(project.metrics("yolo-int8"), project.metrics("yolo-int8.speed"))

    provenance = project.read_json("artifacts/yolo-int8/provenance.json")
    assert (provenance["samples"]["count"], provenance["samples"]["skipped"]) == (train or 309, 1)
    assert "QLinearConv" in dict(operators(project))
    metrics = project.metrics("yolo-int8")
    assert metrics["map"] > 20
    # Sixteen images cannot resolve the example's gate, and the verdict says so.
    assert not any(notice.fails for notice in checked.notices)
    assert checked.passed if val is None else "few_labels" in [notice.kind for notice in checked.notices]


@pytest.mark.parametrize(("train", "val"), [(24, 16), pytest.param(None, None, marks=pytest.mark.slow)])
def test_yolo_with_its_decoder_and_unnamed_nodes(project, zoo, train, val):
    use_example(project, "yolo-with-decoder")
    model = onnx.load(zoo / "models/yolov5n_320.onnx")
    for node in model.graph.node:
        node.ClearField("name")
    project.add_model("data/yolo.onnx", model)
    add_coco(project, zoo, train, val)
    checked = finish(project)
    print(project.metrics("yolo-int8"))

    assert all(quantized for kind, quantized in operators(project) if kind == "Conv")
    assert "collapsed" not in project.metrics("yolo-int8")
    assert checked.passed, checked


def test_segmentation(project, zoo):
    use_example(project, "segmentation")
    project.link("data/deeplab.onnx", zoo / "models/deeplab_v3_257.onnx")
    add_coco(project, zoo, 8, 0)
    labels = project.read_json(project.link("data/instances.json", zoo / "data/coco_val/masks.json"))
    for name in sorted(image["file_name"] for image in labels["images"])[:24]:
        project.link(f"data/val/{name}", zoo / "data/coco_val/images" / name)
    checked = finish(project, "deeplab-int8")
    metrics = project.metrics("deeplab-int8")
    print(metrics)
    assert metrics["float_miou"] > 15 and metrics["agreement"] > 70
    assert checked.passed, checked
    assert (project.root / "report/index.html").read_text().count('class="layer"') == 8


@pytest.mark.parametrize("models", [["top-down"], pytest.param(["yolo", "top-down"], marks=pytest.mark.slow)])
def test_pose(project, zoo, models):
    use_example(project, "pose")
    project.link("data/yolo-pose.onnx", zoo / "models/yolo11n_pose_640.onnx")
    project.link("data/simplepose.onnx", zoo / "models/simplepose_nano_256x192.onnx")
    project.link("data/keypoints.json", zoo / "data/coco_people/keypoints.json")
    for index, image in enumerate(sorted((zoo / "data/coco_people/images").iterdir())[:24]):
        project.link(f"data/{'val' if index % 3 else 'train'}/{image.name}", image)
    project.build(*(f"{model}-int8" for model in models))
    project.run_stages("report")
    for model in models:
        print(metrics := project.metrics(f"{model}-int8"))
        assert metrics["float_keypoint_map"] > 30 and metrics["agreement"] > 75
    assert (project.root / "report/index.html").read_text().count("<circle") > 50


@pytest.mark.pipeline
def test_yolo_with_an_attention_softmax(project):
    use_example(project, "yolo-with-decoder")
    grid = np.stack(np.meshgrid(np.arange(4), np.arange(4)), -1).reshape(16, 2) * 16 + 8
    model = parse(
        """yolo (float[1, 3, 64, 64] image) => (float[1, 16, 7] rows) {
            a = Conv <strides = [16, 16]> (image, stem)
            b = Reshape(a, flat)
            tokens = Transpose <perm = [0, 2, 1]> (b)
            queries = MatMul(tokens, query)
            likeness = MatMul(queries, b)
            attention = Softmax <axis = -1> (likeness)
            mixed = MatMul(attention, tokens)
            both = Add(mixed, tokens)
            raw = MatMul(both, head)
            squashed = Sigmoid(raw)
            scaled = Mul(squashed, scale)
            rows = Add(scaled, origin)
        }""",
        stem=(8, 3, 16, 16),
        flat=np.array([1, 8, 16]),
        query=(8, 8),
        head=(8, 7),
        scale=np.array([4, 4, 24, 24, 1, 1, 1], "f4"),
        origin=np.pad(grid, [(0, 0), (0, 5)]).astype("f4"),
    )
    project.add_model("data/yolo.onnx", model)
    project.add_images("data/train", 16, (64, 64))
    project.add_images("data/val", 8, (64, 64), seed=1)
    checked = finish(project)

    assert [quantized for kind, quantized in operators(project) if kind in ("Conv", "MatMul")] == [True] * 5
    assert "Softmax" in dict(operators(project))
    rows = Session(project.root / "artifacts/yolo-int8/model.onnx").run({"image": np.ones((1, 3, 64, 64), "f4")})[
        "rows"
    ]
    assert 0 < rows[..., 4:].min() < rows[..., 4:].max() < 1
    assert checked.passed, checked


@pytest.mark.pipeline
def test_restoration_through_dvc(project):
    use_example(project, "restoration")
    runpy.run_path(str(REPOSITORY / "examples/restoration/standin.py"))["write"](project.root / "data")
    project.add_images("data/faces", 10, (96, 80))
    project.init_dvc()
    assert "report" in project.repro()

    names = ("dynamic", "static", "existing")
    for name in names:
        assert 35 < project.metrics(name)["psnr_db"] < 100
        assert project.metrics(f"{name}.speed")["latency_ms"] > 0
    shown = project.dvc("metrics", "show").stdout
    assert all(word in shown for word in ("psnr_db", "latency_ms", *names))
    assert project.edgekiln("check", "--strict").returncode == 0

    project.dvc("plots", "show", "--out", "drawn")
    page = (project.root / "drawn/index.html").read_text()
    assert all(f"plots/{name}/{plot}.json" in page for name in names for plot in ("outputs", "classes"))
    assert f'"sqnr_db": {json.dumps(project.metrics("static")["sqnr_db"])}' in page
