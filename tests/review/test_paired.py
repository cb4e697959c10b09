"""Each sample's results give the scores again, on any part of the holdout."""

import json

import numpy as np
import pytest

from stages.verdict.paired import Results, compare
from tests.support.scripted import evaluate
from tests.tasks.outputs import COUNT, TASKS, damaged

FILE = "build/results/t/samples.json"


@pytest.mark.parametrize("case", TASKS)
def test_a_part_of_the_holdout_scores_as_it_would_alone(project, case):
    make, task, labels, metric = TASKS[case]
    settings = {"task": task} | ({"labels": labels(project)} if labels else {})
    worse = {name: value[np.roll(np.arange(COUNT), 1)] for name, value in make().items()}
    for name, value in make().items():
        worse[name][::3] = damaged(make())[name][::3]
        worse[name][1::3] = value[1::3]
    evaluate(project, make(), worse, **settings)
    whole = Results(project.root / FILE)
    alone = evaluate(project, make(), worse, holdout_samples=COUNT - 7, **settings)
    part = Results(project.root / FILE)
    # An operating point and a nearest neighbour depend on the other images.
    names = {name for name in part.columns if not name.endswith(("precision", "recall"))}
    assert names >= {"sqnr_db", "cosine", *filter(None, [metric, metric and f"float_{metric}"])}
    assert ("agreement" in names) == (task["type"] != "embedding")
    for name in names:
        pair = compare(whole, part, name)
        assert (pair.then, pair.now) == pytest.approx([alone[name]] * 2, abs=0.006), name
        assert pair.margin < 1e-4 and pair.shared < pair.before and not pair.relabelled


def results(path, right, labels="a"):
    samples = [[f"{index}", f"{labels}{index}"] for index in range(len(right))]
    column = {
        "kind": "ratio",
        "labels": True,
        "parts": [[[index, 100 * int(each), 1] for index, each in enumerate(right)]],
    }
    path.write_text(json.dumps({"samples": samples, "scores": {"top1": column}}))
    return Results(path)


def test_the_margin_covers_the_true_change(tmp_path):
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        hardness, luck = random.random((2, 200))
        then, now = hardness < 0.8, np.where(luck < 0.25, random.random(200) < 0.64, hardness < 0.8)
        pair = compare(results(tmp_path / "a", then), results(tmp_path / "b", [*now, *[False] * 50]), "top1")
        assert pair.shared == 200 and pair.margin < 9
        covered += abs(pair.now - pair.then + 4) <= pair.margin
    assert 180 <= covered <= 198


def test_other_labels_leave_nothing_to_compare(tmp_path):
    assert compare(results(tmp_path / "a", [1] * 9), results(tmp_path / "b", [1] * 9, "b"), "top1") is None
