"""Polygons, keypoints, data.yaml, Pascal VOC, PNG masks and transcripts."""

import io
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from faster_coco_eval.core import mask as coco_masks
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import make_task
from stages.lib.labels.attaching import attach_labels
from stages.lib.labels.common import DIFFICULT
from stages.lib.labels.mask_file import MaskFile, read_masks

VOC = """<?xml version="1.0" encoding="utf-8"?>
<annotation><size><width>20</width><height>10</height></size>
<object><name>dog</name><bndbox><xmin>5</xmin><ymin>2</ymin><xmax>15</xmax><ymax>8</ymax></bndbox></object>
<object><name>cat</name><difficult>1</difficult>
<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>4.5</xmax><ymax>4</ymax></bndbox></object></annotation>"""
SQUARE = np.zeros((10, 20), np.uint8)
SQUARE[2:8, 5:15] = 1


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def attach(labels, files, **task):
    """For one image of 20 x 10 pixels."""
    for path, content in (files | {"data/images/val/a.jpg": ""}).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    samples, file = [{"path": "data/images/val/a.jpg", "width": 20, "height": 10}], MaskFile(*[Path("masks.bin")] * 2)
    summary = attach_labels(labels, make_task(task), Path("data/images/val"), samples, mask_file=file)
    return samples[0], summary


def class_map(labels, files, **task):
    sample, summary = attach(labels, files, type="segmentation", **task)
    return cv2.imdecode(np.frombuffer(read_masks(summary, sample), np.uint8), cv2.IMREAD_UNCHANGED).astype(int) - 1


def png(values, mode=None):
    image = Image.fromarray(values)
    image.convert(mode or image.mode).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def coco(outline):
    annotation = {"image_id": 1, "category_id": 4, "bbox": [5, 2, 10, 6], "segmentation": outline}
    document = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [annotation], "categories": [{"id": 4}]}
    return {"data/l.json": json.dumps(document)}


def test_a_polygon_counts_as_its_box_and_data_yaml_names_the_classes():
    files = {"data/labels/val/a.txt": "1 .25 .2 .75 .2 .5 .8\n0 .5 .5 .5 .6", "data/data.yaml": "names: [cat, 'no']"}
    for labels in ("data/labels/val", "data/data.yaml"):
        sample, summary = attach(labels, files, type="detection")
        assert sample["boxes"] == [[5, 2, 15, 8, 1, 0], [5, 2, 15, 8, 0, 0]]
        assert summary["names"] == {"0": "cat", "1": "no"}


def test_yolo_keypoints_are_cropped_around_for_a_top_down_model():
    files = {"data/l/a.txt": "0 .5 .5 .4 .4 .5 .5 2 0 0 0"}
    sample, _ = attach("data/l", files, type="pose", format="heatmaps")
    assert (sample["keypoints"], sample["region"]) == ([[10, 5, 2, 0, 0, 0]], [5, 2.5, 15, 7.5])
    assert "region" not in attach("data/l", files, type="pose", format="yolov8")[0]


def test_voc_classes_follow_the_models_names_and_difficult_objects_are_not_counted():
    assert attach("data/l", {"data/l/a.xml": VOC}, type="detection")[0]["boxes"] == [
        [5, 2, 15, 8, 1, 0],
        [0, 0, 4.5, 4, 0, DIFFICULT],
    ]
    assert attach("data/l", {}, type="detection", classes=["Dog", "owl", "Cat"])[0]["boxes"][1][4] == 2
    with pytest.raises(UserError, match="has no class 'dog'"):
        attach("data/l", {}, type="detection", classes=["cat"])


def test_every_form_of_mask_gives_the_same_pixels():
    compressed = coco_masks.encode(np.asfortranarray(SQUARE))
    runs = [52, *[6, 4] * 9, 6, 52]
    forms = [[[5, 2, 15, 2, 15, 8, 5, 8]], compressed | {"counts": compressed["counts"].decode()}]
    for outline in (*forms, {"size": [10, 20], "counts": runs}):
        np.testing.assert_array_equal(class_map("data/l.json", coco(outline)), SQUARE)
    np.testing.assert_array_equal(class_map("data/y", {"data/y/a.txt": "0 .25 .2 .75 .2 .75 .8 .25 .8"}), SQUARE)
    for content in (
        png(SQUARE),
        png(SQUARE, "P"),
        png(SQUARE, "RGB"),
        png(SQUARE * 255),
        png(SQUARE * 255, "1"),
        png(SQUARE.astype("u2")),
    ):
        np.testing.assert_array_equal(class_map("data/m", {"data/m/a.png": content}), SQUARE)


def test_the_ignored_value_of_a_mask_is_not_scored():
    values = SQUARE * 3
    values[0] = 255
    assert set(class_map("data/m", {"data/m/a.png": png(values)}).ravel()) == {-1, 0, 3}


@pytest.mark.parametrize(
    ("labels", "files", "message"),
    [
        ("data/l.json", coco({"size": [10, 20], "counts": [10**9]}), "the RLE of a mask of 10 x 20"),
        ("data/l.json", coco([[0, 0, 1e11, 0, 5, 5]]), "needs polygons"),
        ("data/l.json", coco([[0, 0, 80, 9] * 7000]), "1,120,000 pixels in length, and the limit is 1,000,000"),
        ("data/l.json", coco([[0, 0, 2, 0, 2, 2]] * 2001), "2,001 polygons, and the limit is 2,000"),
        ("data/l.json", coco([]), "no polygon and no mask"),
        ("data/m", {"data/m/a.png": png(SQUARE[:5])}, "is 20x5 pixels"),
        ("data/m", {"data/m/a.png": png(np.dstack([SQUARE, 0 * SQUARE, SQUARE]))}, "is in colour"),
        ("data/m", {"data/m/a.png": png(SQUARE)[:45]}, "cannot be read as a PNG mask"),
        ("data/m", {"data/m/a.xml": VOC}, "Pascal VOC .xml files, but the task"),
    ],
)
def test_a_bad_mask_is_named(labels, files, message):
    with pytest.raises(UserError, match=message):
        class_map(labels, files)


@pytest.mark.parametrize(
    "content",
    ["a.jpg\t007, Bond", "a.jpg 007, Bond", 'file,conf,text\na.jpg,1,"007, Bond"', "b.jpg;x\na.jpg;007, Bond"],
)
def test_a_transcript_stays_text(content):
    assert attach("data/l.txt", {"data/l.txt": content}, type="text")[0]["text"] == "007, Bond"
