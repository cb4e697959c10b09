"""`run.py --check` stops a runtime, a decoder or a manifest that changes the answers."""

import json

import numpy as np
import pytest

from stages.export.device.check import findings
from stages.export.device.model import Model
from stages.lib.graph.session import OnnxPredictor
from stages.lib.step.predictor import Decoded
from stages.tasks.detection.results import distance
from tests.export.building import edit_manifest, exported, run_py
from tests.support.converted import tiny_project
from tests.support.models import parse
from tests.support.scripted import scripted_model
from tests.tasks.outputs import TASKS

YOLOV8 = {"type": "detection", "format": "yolov8"}


def failed(model, damage=lambda outputs: outputs):
    """Whether the check fails if the runtime's outputs go through `damage`."""
    predictor, predict = model.network.predictor, model.network.predictor.predict
    predictor.predict = lambda inputs: damage(predict(inputs))
    try:
        return not all(each.passed for each in findings(model))
    finally:
        del predictor.predict


def changing(name, index, change):
    def damage(outputs):
        array = outputs[name].copy()
        array[index] = change(array[index])
        return type(outputs)(outputs | {name: array})

    return damage


def transposed(name):
    return changing(name, ..., lambda maps: maps.swapaxes(-1, -2))


def swapped(name, *index):
    return changing(name, index, lambda pair: np.flip(pair.copy(), len(index) - 1))


ALL = slice(None)
OF_BOXES = {
    "no scores": changing("rows", np.s_[:, 4:6], np.zeros_like),
    "half the scores": changing("rows", np.s_[:, 4:6], lambda scores: scores / 2),
    "x for y": swapped("rows", ALL, [0, 1]),
    "shifted": changing("rows", np.s_[:, 0], lambda x: x + 4),
    "NaN": changing("rows", np.s_[:, 4], lambda scores: scores * np.nan),
}
OF_CLASSES = {"other classes": swapped("rows", ALL, [4, 5])}
DAMAGE = {
    "classification": {"other classes": swapped("logits", ALL, [1, 2])},
    "detection": OF_BOXES | OF_CLASSES,
    "instances": OF_BOXES | OF_CLASSES | {"transposed": transposed("prototypes")},
    "people": OF_BOXES | {"left for right": swapped("rows", ALL, [5, 11])},
    "heatmaps": {"transposed": transposed("maps"), "other joints": swapped("maps", ALL, [0, 5])},
    "landmarks": {"x for y": swapped("points", ALL, [0, 1])},
    "masks": {"transposed": transposed("maps"), "other classes": swapped("maps", ALL, [1, 2])},
    "embedding": {"reversed": swapped("vector", ALL, ALL)},
    "text": {"other letters": swapped("steps", ALL, ALL, [1, 2]), "reversed": swapped("steps", ALL, ALL)},
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_runtime_that_changes_the_answer_fails_in_every_task(project, case):
    make, task, *_ = TASKS[case]
    outputs = {name: array[1:2] for name, array in make().items()}
    folder = exported(
        tiny_project(project, "cut", {"t": {}}, scripted_model(outputs), task=task, holdout_samples=2), "t"
    )
    with Model(folder) as model:
        assert not failed(model, lambda given: {name: each * np.float32(1 + 1e-5) for name, each in given.items()})
        assert [name for name, damage in DAMAGE[case].items() if not failed(model, damage)] == []


def faint_detector():
    """8 x 8 cells with boxes in pixels. Its two scores are the red and the blue of a cell, and below 0.001."""
    cells = np.stack(np.meshgrid(np.arange(8), np.arange(8))).reshape(2, 64) * 8 + 4
    return parse(
        """g (float[1, 3, 64, 64] image) => (float[1, 6, 64] rows) {
            maps = Conv <strides = [8, 8]> (image, weights)
            flat = Reshape(maps, shape)
            scores = Mul(flat, faint)
            rows = Concat <axis = 1> (boxes, scores)
        }""",
        weights=np.float32([[1, 0, 0], [0, 0, 1]])[..., None, None] * np.full((8, 8), 1 / 64, np.float32),
        shape=np.array([1, 2, 64]),
        faint=np.float32(1e-3),
        boxes=np.vstack([cells, np.full((2, 64), 8)])[None].astype(np.float32),
    )


def test_scores_are_compared_where_the_known_image_gives_no_detection(project):
    target = {"mode": "fp16"}
    folder = exported(tiny_project(project, "quantize", {"t": target}, faint_detector(), task=YOLOV8), "t")
    assert json.loads((folder / "known/results.json").read_text()) == {"detections": []}
    with Model(folder) as model:
        assert not failed(model)
        assert [name for name, damage in (OF_BOXES | OF_CLASSES).items() if not failed(model, damage)] == []

    # With no detection to show it, an edit to the decoder would go unseen.
    decoder = folder / "stages/tasks/detection/boxes.py"
    decoder.write_text(decoder.read_text().replace("centre - half, centre + half", "centre, centre + 2 * half"))
    assert "FAIL  decoder" in run_py(folder, "--check", status=1).stdout


def test_an_int8_detector_is_held_to_its_own_rounding(project):
    """Its scores are rounded and its boxes are not, so a shift by one pixel of 64 is no rounding."""
    cells = np.stack(np.meshgrid(np.arange(8), np.arange(8))).reshape(2, 64) * 8 + 4
    model = parse(
        """g (float[1, 3, 64, 64] image) => (float[1, 6, 64] rows) {
            maps = Conv <strides = [8, 8]> (image, weights)
            flat = Reshape(maps, shape)
            scores = Sigmoid(flat)
            rows = Concat <axis = 1> (boxes, scores)
        }""",
        weights=np.random.default_rng(0).normal(0, 1, (2, 3, 8, 8)).astype(np.float32)
        * np.float32([1, 9])[:, None, None, None],
        shape=np.array([1, 2, 64]),
        boxes=np.vstack([cells, np.full((2, 64), 40)])[None].astype(np.float32),
    )
    with Model(
        exported(
            tiny_project(project, "quantize", {"t": {"keep_float": ["Sigmoid_*", "Concat_*"]}}, model, task=YOLOV8), "t"
        )
    ) as export:
        assert not failed(export)
        assert failed(export, changing("rows", np.s_[:, 0], lambda x: x + 0.8))


def test_boxes_that_all_move_one_way_are_far_off_though_the_best_is_large():
    boxes = np.array([[0, 0, 900, 900], *([50 * place, 950, 50 * place + 40, 990] for place in range(30))])

    def listed(moves):
        rows = enumerate((boxes + moves).tolist())
        return {"detections": [{"box": box, "score": 0.2 if at else 0.9, "class": 0, "name": "a"} for at, box in rows]}

    at_random = np.random.default_rng(0).uniform(-1, 1, boxes.shape)
    assert distance(listed(0), listed(at_random)) < 0.1
    assert distance(listed(0), listed([3, 0, 3, 0])) > 0.7 < distance(listed(0), listed([-3, 0, 3, 0]))


def test_the_known_image_is_drawn_until_the_model_finds_something(project):
    """This one finds a box only where a cell is very red, which the first drawing nowhere is."""
    model = parse(
        """g (float[1, 3, 64, 64] image) => (float[1, 5, 1] rows) {
            map = Conv(image, weights, bias)
            flat = Reshape(map, shape)
            score = Sigmoid(flat)
            rows = Concat <axis = 1> (box, score)
        }""",
        weights=np.float32([[1, -1, -1]])[..., None, None] * np.full((64, 64), 40 / 64**2, np.float32),
        bias=np.float32([0]),
        shape=np.array([1, 1, 1]),
        box=np.float32([30, 20, 16, 8]).reshape(1, 4, 1),
    )
    task = YOLOV8 | {"score_threshold": 0.5}
    folder = exported(tiny_project(project, "cut", {"t": {}}, model, task=task), "t")
    assert len(json.loads((folder / "known/results.json").read_text())["detections"]) == 1


@pytest.mark.parametrize(
    ("edit", "passes"),
    [
        (lambda content: content.update(classes=["dog", "cat"]), False),
        (lambda content: content["decoding"]["settings"].update(classes=["dog", "cat"]), False),
        (lambda content: content["decoding"]["settings"].update(outputs=["logits"]), False),
        (lambda content: content["preprocess"]["settings"].update(exif=False), False),
        (lambda content: content["known"]["tensors"].pop("outputs"), False),
        (lambda content: content.update(mine="a key of the application's"), True),
    ],
)
def test_an_edited_manifest_fails(export, edit, passes):
    edit_manifest(export, edit)
    with Model(export) as model:
        assert failed(model) != passes


def test_finished_detections_are_compared_as_results(project, monkeypatch):
    """As those of a HEF or a package with NMS inside, which have no twin in the float model's tensors."""
    found = {"boxes": np.float32([[4, 8, 30, 40], [40, 5, 60, 20]]), "scores": np.float32([0.9, 0.26])}
    rows = np.zeros((1, 6, 9))
    rows[0, :, :2] = np.transpose([[17, 24, 26, 32, 0, 0.9], [50, 12.5, 20, 15, 0.26, 0]])
    monkeypatch.setattr(OnnxPredictor, "predict", lambda *_: Decoded(found, labels=np.array([1, 0])))
    folder = exported(tiny_project(project, "cut", {"t": {}}, scripted_model({"rows": rows}), task=YOLOV8), "t")
    with Model(folder) as model:
        assert not failed(model, lambda given: Decoded({name: each[:1] for name, each in given.items()}))
        assert failed(model, lambda given: Decoded({name: each[:0] for name, each in given.items()}))
        assert failed(model, changing("labels", ..., lambda labels: 1 - labels))
        assert failed(model, changing("scores", ..., np.zeros_like))
        assert failed(model, changing("boxes", ..., lambda boxes: boxes + 3))
