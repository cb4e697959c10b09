"""What `init` makes of outputs that the shapes alone would not tell apart."""

import numpy as np
import pytest

from edgekiln.errors import UserError
from edgekiln.project.new_model import guessed_lines
from edgekiln.project.sources import Sources
from tests.support.scripted import SIDE, write
from tests.tasks import outputs as scripted
from tests.tasks.outputs import BOXES, CLASSES, COUNT, SCORES

X0, Y0 = BOXES[:, :2].T
COLUMNS = {"x0": X0, "y0": Y0, "x1": X0 + BOXES[:, 2], "y1": Y0 + BOXES[:, 3], "score": SCORES, "class": CLASSES}
COLUMNS |= {"w": BOXES[:, 2], "h": BOXES[:, 3], "cx": X0 + BOXES[:, 2] / 2, "cy": Y0 + BOXES[:, 3] / 2, "other": 0 * X0}


def final_rows(columns):
    rows = np.zeros((COUNT, 10, len(columns)))
    rows[:, 0] = np.column_stack([COLUMNS[name] for name in columns]) + [
        0.01 * (name[0] in "xywh" or name[1] in "xy") for name in columns
    ]
    return {"rows": rows}


@pytest.mark.parametrize("order", ["other x0 y0 x1 y1 class score", "score class cx cy w h", "y0 x0 y1 x1 score class"])
def test_the_columns_of_final_boxes_are_found(project, guess, order):
    task = guess(final_rows(order.split()), scripted.coco(project))["guess"]["task"]
    assert task == {"type": "detection", "format": "boxes", "columns": order.split()}


def dense_rows(keypoints):
    random = np.random.default_rng(0)
    centres = random.uniform(0, SIDE, (COUNT, 2, 84))
    points = [
        np.concatenate([centres + random.normal(0, 4, centres.shape), random.random((COUNT, 1, 84))], 1)
        for _ in range(keypoints)
    ]
    return {
        "rows": np.concatenate([centres, np.full_like(centres, 20), random.random((COUNT, 2, 84)) ** 9, *points], 1)
    }


def test_keypoint_columns_are_not_classes(guess):
    assert guess(dense_rows(5))["guess"]["task"] == {"type": "pose", "format": "yolov8", "keypoints": 5}
    assert guess(dense_rows(0))["guess"]["task"] == {"type": "detection", "format": "yolov8"}


def test_the_exporters_metadata_is_used(guess):
    found = guess(dense_rows(5), task="pose", kpt_shape="[5, 3]", names="{0: 'cat', 1: 'dog'}")["guess"]
    assert found["task"]["classes"] == ["cat", "dog"] and "metadata" in found["findings"]["task"]
    assert guess(dense_rows(5), kpt_shape="[[", names="{9: 1}")["guess"]["task"]["keypoints"] == 5


def test_landmarks_are_no_classifier(guess):
    task = guess({"y": scripted.landmarks()["points"]})["guess"]["task"]
    assert task == {"type": "pose", "format": "coordinates", "keypoints": 17, "box_frame": [1, 1]}


def test_with_no_evidence_the_task_is_tensors_and_the_reason_is_given(guess):
    found = guess({"y": np.random.default_rng(0).uniform(5, 9, (COUNT, 3))})["guess"]
    assert found["task"] == {"type": "tensors"}
    assert "neither their shapes nor their values" in found["notes"]["task"]


def test_a_trial_that_finds_nothing_settles_nothing(project, guess):
    moved = final_rows(["x0", "y0", "x1", "y1", "score", "class"])
    moved["rows"][:, 0, :4] /= 4
    found = guess(moved, scripted.coco(project))
    text = "\n".join(guessed_lines(found, ""))
    assert "The best of" not in text and "std: 255  # GUESS" in text
    assert "fits your labels" in found["guess"]["warnings"][0]


@pytest.mark.parametrize("train", ["images/train", "../images/train", "[images/train]", "C:\\set\\images\\train"])
def test_a_data_yaml_gives_the_splits_and_the_labels(project, train):
    for split in ("train", "val"):
        project.add_images(f"set/images/{split}", 1)
        write(project, f"set/labels/{split}/0000.txt", "")
    file = project.root / write(project, "set/data.yaml", f"path: /gone\ntrain: {train}\nval: images/val\nnames: [a]")
    sources = Sources.gather(project.root / write(project, "m.onnx", ""), labels=str(file))
    assert {place: path.relative_to(file.parent).as_posix() for place, path in list(sources.files.items())[1:]} == {
        "data/images": "images/train",
        "data/holdout": "images/val",
        "data/labels.yaml": "data.yaml",
        "data/labels": "labels/val",
    }
    file.write_text("train: train.txt\nnames: [a]")
    with pytest.raises(UserError, match="Name the folder with --images"):
        Sources.gather(project.root / "m.onnx", labels=str(file))
