"""A detector's threshold with the best F1, and a classifier's figures by class."""

import numpy as np
import pytest

from stages.tasks.detection.average_precision import BOXES, Objects, Tally
from stages.tasks.detection.boxes import Detections
from stages.tasks.detection.operating_point import operating_point
from stages.tasks.detection.settings import DetectionTask
from tests.support.scripted import details, evaluate, write
from tests.tasks import outputs as scripted
from tests.tasks.outputs import TASKS


@pytest.mark.parametrize("seed", range(8))
def test_no_threshold_has_a_better_f1(seed):
    random, tally, rows, truths = np.random.default_rng(seed), Tally(BOXES, BOXES, 0.25), [], 0
    boxes = np.array([[20 * place, 0, 20 * place + 10, 10] for place in range(8)], float)
    for _ in range(12):
        labels, is_real = random.integers(0, 2, 8), random.random(8) < 0.5
        # Few levels, as from INT8, so that true and false detections tie.
        scores = ((random.random(8) + 0.5 * is_real) / 1.5).round(1 + seed % 3).clip(0.01).astype("f4")
        found = Objects(Detections(boxes, scores, labels))
        tally.add(Objects(found.found[is_real]), found, found)
        rows, truths = [*rows, *zip(scores.tolist(), is_real, strict=True)], truths + is_real.sum()

    def f1(threshold):
        kept = [is_real for score, is_real in rows if score >= threshold]
        return 2 * sum(kept) / (len(kept) + truths)

    point = operating_point(tally.matches("artifact"), 12, 0.01)
    assert f1(point.threshold) == max(f1(score) for score, _ in rows)
    assert f1(point.threshold) == 2 * point.true.sum() / (point.found.sum() + point.truths.sum())


@pytest.mark.parametrize(("stated", "shipped"), [(0.01, 0.4), (0.001, 0.4), (0.1, 0.1)])
def test_an_export_takes_the_threshold_unless_the_user_chose_one(stated, shipped):
    task = DetectionTask(type="detection", format="yolov5", score_threshold=stated)
    assert task.shipped({"threshold": 0.4})["score_threshold"] == shipped
    assert task.shipped({})["score_threshold"] == stated


def test_a_figure_of_the_users_keeps_its_name(project):
    make, task, labels, _ = next(case for case in TASKS.values() if case[1]["type"] == "detection")
    own = write(project, "data/own.py", "def figures(*arguments):\n    return {'recall': 0.5}\n")
    settings = {"task": task | {"metric": f"{own}:figures"}, "gates": {"t": {"recall": {"max": 1}}}}
    for more in ({}, {"labels": labels(project)}):
        metrics = evaluate(project, make(), **settings, **more)
        assert (metrics["recall"], metrics["float_recall"], project.verdict("t").gates[0].passed) == (0.5, 0.5, True)
    assert metrics["precision"] == 100 and 0.01 < metrics["threshold"] < 0.9


def test_a_classifier_has_its_accuracy_by_class_and_its_confusions(project):
    given = scripted.classes()
    given["logits"][[1, 5, 9]] = given["logits"][2]
    evaluate(project, scripted.classes(), given, task={"type": "classification"}, labels=scripted.class_table(project))
    rows = project.read_json("plots/t/classes.json")
    assert [(row["ap"], row["float_ap"], row["boxes"]) for row in rows] == [
        (100, 100, 6),
        (50, 100, 6),
        *[(100, 100, 6)] * 2,
    ]
    assert details(project)["confusions"] == [{"truth": "class 1", "answer": "class 2", "count": 3, "float_count": 0}]
