"""Real models, each in a fresh environment: what run.py prints over the holdout gives the recorded score."""

import csv
import json

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image

from tests.export.building import exported, fresh_python, manifest, results, run_py
from tests.support.zoo import add_zoo_model

pytestmark = [pytest.mark.pipeline, pytest.mark.zoo]


def over_the_holdout(project, tmp_path, section, model, **target):
    """Each image's name with its result, and the new environment's packages."""
    project.write_params({"models": {"m": model}, section: {"t": {"model": "m"} | target}})
    folder = exported(project, "t")
    python = fresh_python(folder, tmp_path / "env")
    run_py(folder, "--check", python=python)
    paths = [project.root / each["path"] for each in project.read_json("build/models/m/plan/holdout.json")["samples"]]
    assert manifest(folder)["scores"] == project.metrics("t")
    if threshold := project.metrics("t").get("threshold"):
        shipped, record = results(folder, *paths, python=python), manifest(folder)
        assert min(each["score"] for result in shipped for each in result["detections"]) >= threshold > 0.1
        record["decoding"]["settings"]["score_threshold"] = 0.01
        (folder / "manifest.json").write_text(json.dumps(record))
    found = dict(zip((path.name for path in paths), results(folder, *paths, python=python), strict=True))
    return found, {path.name.partition("-")[0] for path in (tmp_path / "env").glob("lib/*/*/*.dist-info")}


def test_a_cut_detector(project, tmp_path):
    model = add_zoo_model(project, "yolov5n_320", samples=4, holdout_samples=12)
    found, _ = over_the_holdout(project, tmp_path, "quantize", model, method="minmax", cut={"outputs": "auto"})
    assert (project.root / "build/exports/t/tail.onnx").is_file()
    labels = json.loads((project.root / model["labels"]).read_text())
    images = {image["file_name"]: image["id"] for image in labels["images"]}
    categories = sorted(labels["categories"], key=lambda category: category["id"])
    rows = []
    for name, result in found.items():
        for each in result["detections"]:
            (left, top, right, bottom), category = each["box"], categories[each["class"]]
            assert each["name"] == category["name"]
            box = [left, top, right - left, bottom - top]
            rows.append({"image_id": images[name], "category_id": category["id"], "bbox": box, "score": each["score"]})
    truth = COCO(labels)
    scoring = COCOeval_faster(truth, truth.loadRes(rows), "bbox")
    scoring.params.imgIds = [images[name] for name in found]
    scoring.run()
    assert 10 < project.metrics("t")["map"] == pytest.approx(100 * scoring.stats[0], abs=0.011)


def test_a_segmenter(project, tmp_path):
    model = add_zoo_model(project, "selfie_seg_144x256", samples=4, holdout_samples=8, labels="data/masks")
    (project.root / "data/masks").mkdir()
    # Any labels will do, so the middle of each photo counts as the person.
    masks = {}
    for line in (project.root / model["holdout"]).read_text().split():
        photo = project.root / "data" / line
        width, height = Image.open(photo).size
        masks[photo.name] = np.zeros((height, width), bool)
        masks[photo.name][height // 4 :, width // 4 : -width // 4] = True
        Image.fromarray(masks[photo.name]).convert("L").save(project.root / f"data/masks/{photo.stem}.png")
    found, _ = over_the_holdout(project, tmp_path, "quantize", model, method="minmax")
    both = either = 0
    for name, result in found.items():
        person = np.zeros_like(masks[name])
        for counts in (each["mask"]["counts"] for each in result["segments"] if each["class"] == 1):
            person = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(person.shape, order="F")
        both, either = both + (person & masks[name]).sum(), either + (person | masks[name]).sum()
    assert 10 < project.metrics("t")["miou"] == pytest.approx(100 * both / either, abs=0.006)


def test_a_litert_classifier_needs_no_onnx_runtime(project, tmp_path):
    model = add_zoo_model(project, "mobilenetv1_025_128", samples=8, holdout_samples=40)
    found, packages = over_the_holdout(project, tmp_path, "litert", model, integer_only=True)
    assert "ai_edge_litert" in packages and "onnxruntime" not in packages
    with (project.root / model["labels"]).open() as file:
        truth = {row[0].rpartition("/")[2]: row[1] for row in csv.reader(file)}
    right = [str(result["classes"][0]["class"]) == truth[name] for name, result in found.items()]
    assert 10 < project.metrics("t")["top1"] == pytest.approx(100 * np.mean(right))
    [[given]] = (part["inputs"] for part in manifest(project.root / "build/exports/t")["parts"])
    assert (given["dtype"], given["layout"], given["shape"]) == ("int8", "nhwc", [1, 128, 128, 3])
    assert given["scale"] == pytest.approx(2 / 255, rel=0.05)
