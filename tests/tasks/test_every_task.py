"""What holds for every task: a sound artifact passes, a damaged one fails its gate, and a dead one is called out."""

import json
import subprocess
import sys

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_names
from tests.support.project import REPOSITORY
from tests.support.scripted import details, evaluate, scripted_model, write
from tests.tasks import outputs as scripted
from tests.tasks.outputs import COUNT, TASKS, damaged

PICTURES = {"answers", "boxes", "masks", "keypoints", "neighbours", "strings", "pictures"}


def passed(project):
    return {gate.metric: gate.passed for gate in project.verdict("t").gates}


@pytest.mark.parametrize("case", TASKS)
def test_damage_lowers_agreement_and_fails_the_gates(project, case):
    make, task, labels, metric = TASKS[case]
    gates = {"agreement": {"min": 90}} | ({metric: {"max_drop": 2}} if metric else {})
    settings = {"task": task, "gates": {"t": gates}} | ({"labels": labels(project)} if labels else {})
    sound = evaluate(project, make(), **settings)
    assert (sound["agreement"], passed(project)) == (100, dict.fromkeys(gates, True))
    assert metric is None or sound[metric] == sound[f"float_{metric}"] > 95
    assert not {"collapsed", "unscored"} & sound.keys()

    project.add_model("artifacts/t/model.onnx", scripted_model(damaged(make())))
    project.run_stage("evaluate@t")
    broken = project.metrics("t")
    assert 0 < broken["agreement"] < 75 and broken["margin"] > 3
    assert passed(project) == dict.fromkeys(gates, False)
    assert PICTURES & details(project)["worst"][0].keys()


@pytest.mark.parametrize("case", sorted(set(TASKS) - {"masks"}))
def test_a_dead_artifact_has_collapsed(project, case):
    make, task, *_ = TASKS[case]
    random = np.random.default_rng(0)
    # Not constant, so that it takes the task to see it.
    dead = {name: random.uniform(0, 1e-3, value.shape) for name, value in make().items()}
    if case in ("classification", "polygons", "text"):
        next(iter(dead.values()))[(..., 0) if case != "polygons" else (slice(None), 0)] += 1
    assert "collapsed" in evaluate(project, make(), dead, task=task)


def offsets():
    """YOLOX's rows: a neighbouring cell reports each object."""
    rows = np.zeros((COUNT, 64, 7))
    rows[:, :, :4] = 1.6, 0.5, np.log(2), np.log(2)
    rows[np.arange(COUNT), 9 + np.arange(COUNT), 4:6] = 0.9
    return {"rows": rows}


@pytest.mark.parametrize(
    ("outputs", "task", "cause"),
    [
        (offsets, {"type": "detection", "format": "yolov5"}, "offsets from a grid"),
        (lambda: {"rows": scripted.people()["rows"]}, {"type": "detection", "format": "yolov8"}, "scores reach"),
        (scripted.landmarks, {"type": "pose", "format": "coordinates"}, "as if they were normalised"),
        (lambda: {"maps": scripted.segments()["maps"] * 0}, {"type": "segmentation"}, "for every pixel"),
        (lambda: {"steps": scripted.steps()["steps"] * 0}, {"type": "text"}, "reads no text"),
    ],
)
def test_a_wrong_decoder_gives_no_agreement_and_fails_its_gate(project, outputs, task, cause):
    metrics = evaluate(project, outputs(), damaged(outputs()), task=task, gates={"t": {"agreement": {"min": 1}}})
    assert cause in metrics["unscored"] and "agreement" not in metrics
    assert passed(project) == {"agreement": False}


def test_the_right_decoder_sees_the_damage(project):
    task = {"type": "detection", "format": "yolox"}
    assert 20 < evaluate(project, offsets(), damaged(offsets()), task=task)["agreement"] < 60


def test_the_character_error_rate_counts_edits(project):
    wrong = scripted.steps()
    wrong["steps"][0] = np.eye(5)[0]
    metrics = evaluate(project, scripted.steps(), wrong, task=TASKS["text"][1], labels=scripted.transcripts(project))
    assert metrics["cer"] == round(100 * len(scripted.WORDS[0]) / len("".join(scripted.WORDS)), 2)
    assert (metrics["float_cer"], metrics["exact"]) == (0, round(100 - 100 / COUNT, 2))


OWN = """
def figures(outputs, float_outputs, sample):
    best = sample["decode"](outputs)["classes"][0]["class"]
    shift = abs(outputs["logits"] - float_outputs["logits"]).max()
    return {"recall": best == 1 if sample["label"] == 1 else None, "shift": shift}
"""


def test_the_users_own_figures_are_averaged_and_gated(project):
    task = {"type": "classification", "metric": write(project, "data/own.py", OWN) + ":figures"}
    gates = {"t": {"recall": {"max_drop": 0.1}, "shift": {"max_drop": 3}, "misspelt": {"min": 0}}}
    settings = {"task": task | {"lower_is_better": ["shift"]}, "labels": scripted.class_table(project), "gates": gates}
    metrics = evaluate(project, scripted.classes(), damaged(scripted.classes()), **settings)
    assert [metrics[name] for name in ("recall", "float_recall", "shift", "float_shift")] == [0, 1, 2.5, 0]
    assert passed(project) == {"recall": False, "shift": True, "misspelt": False}

    for returned, message in (("{'top1': 1}", "edgekiln uses itself"), ("'good'", "must return a number")):
        write(project, "data/own.py", f"def figures(*arguments):\n    return {returned}\n")
        with pytest.raises(UserError, match=message):
            evaluate(project, scripted.classes(), **settings)


def test_float_is_checked_against_the_labels_before_anything_is_built(project, capsys):
    settings = {"task": {"type": "classification"}, "labels": scripted.class_table(project)}
    evaluate(project, scripted.classes(), **settings)
    project.run_stages("check-float@m")
    assert "The float model scores top1 100 on 24" in capsys.readouterr().err
    assert [(file.name, file.read_text()) for file in (project.root / "build/models/m/checked").iterdir()] == [
        ("none", "")
    ]
    assert "build/models/m/checked" in project.read_json("build/config/calibrate/m.json")["inputs"]

    write(project, "data/labels.csv", "".join(f"{index}.png,{(index + 2) % 4}\n" for index in range(COUNT)))
    with pytest.raises(UserError, match=r"does not fit the float model, which scores top-1 0\.0"):
        project.run_stages("plan@m", "check-float@m")


def test_results_need_no_runtime_and_no_scoring_library():
    imports = "; ".join(f"import stages.tasks.{name}.results" for name in task_names())
    code = f"import json, sys; {imports}; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY))
    assert not {"onnx", "onnx_ir", "onnxruntime", "faster_coco_eval", "ruamel"} & set(loaded)
