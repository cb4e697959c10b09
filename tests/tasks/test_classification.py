import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from tests.support.scripted import details, doubts, evaluate, write

TASK = {"type": "classification"}


def logits(answers, classes=10):
    """Each answer first, then the classes after it in turn."""
    return {"logits": np.array([np.roll(np.arange(classes, 0.0, -1), answer) for answer in answers])}


def csv(project, labels):
    return write(project, "data/labels.csv", "".join(f"{index}.png,{label}\n" for index, label in enumerate(labels)))


@pytest.mark.parametrize("batch", [1, 4])
def test_scores_count_each_image_once(project, batch):
    labels = csv(project, [0, 1, 2, 3, 4])
    metrics = evaluate(project, logits([0, 1, 2, 3, 0]), logits([0, 1, 0, 4, 0]), labels=labels, task=TASK, batch=batch)
    expected = {"top1": 40, "float_top1": 80, "top5": 80, "float_top5": 100, "agreement": 60}
    assert {key: metrics[key] for key in expected} == expected
    assert list(metrics)[:9] == ["size_bytes", *expected, "sqnr_db", "cosine", "max_abs_diff"]
    assert {case["name"] for case in details(project)["worst"][:2]} == {"data/val/2.png", "data/val/3.png"}


def test_unlabelled_images_count_for_agreement_only(project, capsys):
    metrics = evaluate(project, logits([0, 1, 2, 3]), logits([0, 1, 0, 0]), labels=csv(project, [0, 1]), task=TASK)
    assert (metrics["top1"], metrics["agreement"]) == (100, 50)
    assert "nothing for 2 of 4 holdout images" in capsys.readouterr().err


def test_a_class_out_of_range_is_named(project):
    with pytest.raises(UserError, match=r"labels.csv: data/val/1.png is labelled with class 10, out of range"):
        evaluate(project, logits([0, 9]), labels=csv(project, [1, 10]), task=TASK)


def test_labels_that_count_from_one_are_named_with_their_remedy(project):
    outputs, labels = logits(range(8)), csv(project, range(1, 9))
    with pytest.raises(UserError, match=r"Set `task\.label_offset: -1`"):
        evaluate(project, outputs, labels=labels, task=TASK)
    assert evaluate(project, outputs, labels=labels, task=TASK | {"label_offset": -1})["top1"] == 100


def test_labels_of_another_model_are_not_scored_as_zero(project):
    with pytest.raises(UserError, match=r"does not fit the float model, which scores top-1 0\.0 on 20"):
        evaluate(
            project, logits([i % 5 for i in range(20)]), labels=csv(project, [5 + i // 4 for i in range(20)]), task=TASK
        )


def test_one_answer_for_everything_is_a_collapse(project):
    drifting = {"logits": logits([3] * 8)["logits"] + np.arange(8)[:, None]}
    assert evaluate(project, logits(range(8)), drifting, task=TASK)["collapsed"] == "the same class for every image"


def test_answers_that_vary_but_are_not_floats_are_a_collapse(project):
    def verdict(shared):
        given = [(index + (index >= shared)) % 5 for index in range(20)]
        return evaluate(project, logits([index % 5 for index in range(20)]), logits(given), task=TASK).get("collapsed")

    assert (verdict(1), verdict(2)) == ("float's class on only 1 of 20 images", None)


def test_a_float_model_with_one_answer_points_at_normalisation(project):
    metrics = evaluate(project, logits([3] * 8), task=TASK)
    assert "collapsed" not in metrics
    assert "may normalise its input itself" in doubts(project)[0]
    assert details(project)["inputs"][0]["range"][1] < 0.03


def test_outputs_or_a_function_settle_which_scores_count(project):
    reference = {"features": np.ones((2, 4)), **logits([0, 1])}
    candidate = {"features": np.ones((2, 4)), **logits([0, 2])}
    with pytest.raises(UserError, match=r"features \[1, 4\], logits \[1, 10\]. Name it in `task.outputs`"):
        evaluate(project, reference, candidate, task=TASK)
    assert evaluate(project, reference, candidate, task=TASK | {"outputs": ["logits"]})["agreement"] == 50
    write(project, "data/mine.py", "def odd(outputs):\n    return outputs['logits'][0, 5:]\n")
    assert evaluate(project, reference, candidate, task=TASK | {"function": "data/mine.py:odd"})["agreement"] == 100


@pytest.mark.parametrize(("shape", "message"), [((2, 3, 4), "one score for each class"), ((2, 1), "is one score")])
def test_an_output_that_ranks_no_classes_is_refused(project, shape, message):
    with pytest.raises(UserError, match=message):
        evaluate(project, {"out": np.ones(shape)}, task=TASK)
