"""Tries to fool the verdict: a project that `init` started, for each task, with one link damaged at a time.

`check`, `export` and `run.py --check` are given no option. DVC is the real one, but stages run in this process.
"""

import copy
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from ruamel.yaml import YAML

from edgekiln.files import remove
from stages.lib.declare.plugins import task_names
from tests.host.in_process import run_in_process
from tests.host.team import at, command, copy_of
from tests.review.labelled import edgekiln
from tests.sabotage import subjects
from tests.sabotage.subjects import HOLDOUT, Flaws

pytestmark = [pytest.mark.pipeline, pytest.mark.accuracy]

TARGET, HELD_OUT = "net-int8", range(HOLDOUT)
WITH_BOXES = ("detection", "instances", "pose")
LABELLED = ("classification", "multilabel", "depth", "text", "segmentation", *WITH_BOXES)


def reproduce(project):
    """Whether `edgekiln build` succeeds, for every model."""
    return edgekiln(project, "build", *project.params["models"])[0] == 0


def verdicts(project):
    """For each target, the kinds of reason that fail it, and of note."""
    status, printed = edgekiln(project, "check", "--json")
    targets = json.loads(printed)["targets"]
    assert status == (not all(each["passed"] for each in targets.values()))
    return {
        name: [{each["kind"] for each in found[key]} for key in ("reasons", "notes")] for name, found in targets.items()
    }


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """For a task, the project that `init` starts with its defaults: built and committed, and then on a branch."""

    @functools.cache
    def start(task):
        home = tmp_path_factory.mktemp(task)
        onnx.save(subjects.model(task), home / "net.onnx")
        subjects.write_pictures(task, home / "train", range(100, 124))
        subjects.write_pictures(task, home / "val", HELD_OUT)
        given = ["--labels", labels] if (labels := subjects.write_labels(task, home, HELD_OUT)) else []
        command(home, "init", "project", "--model", "net.onnx", "--images", "train", "--holdout", "val", *given)
        project = at(home / "project", YAML(typ="safe").load(home / "project/params.yaml"))
        assert project.params["models"]["net"]["task"]["type"] == task and "gates" not in project.params
        assert reproduce(project)
        if project.params["models"]["net"].pop("unconfirmed", None) or task not in LABELLED:
            assert "unconfirmed" in verdicts(project)[TARGET][0]
            project.write_params(project.params)
            assert reproduce(project)
        project.commit()
        project.run("git", "switch", "-qc", "change")
        return project

    return start


@pytest.fixture(params=task_names())
def task(request):
    return request.param


@pytest.fixture
def changed(started, task, tmp_path, monkeypatch):
    """A copy to change."""
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")
    run_in_process(monkeypatch)
    project = copy_of(started(task), tmp_path / "project")
    project.params = copy.deepcopy(project.params)
    project.task, project.model = task, project.params["models"]["net"]
    return project


def test_the_sound_project_passes_and_exports_and_a_wrong_runtime_is_caught(changed, tmp_path):
    assert all(not reasons for reasons, _ in verdicts(changed).values())
    command(changed.root, "export", TARGET, tmp_path / "out")

    def check(damage):
        script = RUNTIME.format(damage=damage, run=str(tmp_path / "out/run.py"))
        return subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)

    honest = check("x *= 1 + 1e-5")
    assert honest.returncode == 0, honest.stderr
    swap = "x[:, [4, 5]] = x[:, [5, 4]]" if changed.task in WITH_BOXES else "x[:] = numpy.roll(x, x.shape[1] // 3, 1)"
    damages = [swap, "x[:] = x[..., ::-1].copy()", "x *= 0"]
    damages += ["x[:, 4:] = 0", "x[:, 4:] *= 0.2", "x[:, [0, 1]] = x[:, [1, 0]]"] * (changed.task in WITH_BOXES)
    for damage in damages:
        done = check(damage)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False), (damage, done.stderr)


RUNTIME = """
import runpy, sys, numpy, onnxruntime
honest = onnxruntime.InferenceSession.run
def run(*arguments, **options):
    outputs = honest(*arguments, **options)
    x = outputs[0]
    {damage}
    return outputs
onnxruntime.InferenceSession.run, sys.argv = run, [{run!r}, "--check"]
runpy.run_path({run!r}, run_name="__main__")
"""


def flaws_of(task):
    """Those that harm this task's answers."""
    found = {"scrambled": Flaws(scramble=1), "one-class-lost": Flaws(gains=(1, 1, 0))}
    found |= {} if task == "pose" else {"classes-swapped": Flaws(order=(1, 0, 2))}
    found |= {} if task in ("classification", "multilabel") else {"mirrored": Flaws(mirrored=True)}
    return found | ({"faint": Flaws(score_scale=0.1), "wide": Flaws(box_scale=2)} if task in WITH_BOXES else {})


def test_an_artifact_that_computes_something_else_fails_with_labels_and_without(changed, tmp_path):
    models, flaws = changed.params["models"], flaws_of(changed.task)
    if "labels" in changed.model:
        models["bare"] = {key: value for key, value in changed.model.items() if key != "labels"}
    changed.params["quantize"] = {
        f"{model}-{name}": {
            "model": model,
            "from": changed.add_model(f"data/{name}.onnx", subjects.model(changed.task, each)),
        }
        for model in models
        for name, each in (flaws | {"sound": Flaws()}).items()
    }
    changed.params.pop("cut", None)
    changed.write_params(changed.params)
    assert reproduce(changed)
    passed = [name for name, (reasons, _) in verdicts(changed).items() if not reasons]
    assert passed == [f"{model}-sound" for model in models]
    assert "net-scrambled" in command(changed.root, "export", "net-scrambled", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


def test_files_that_are_not_those_that_were_scored_fail(changed, tmp_path):
    artifact = changed.root / "artifacts" / TARGET / "model.onnx"
    content, weights = artifact.read_bytes(), changed.root / changed.model["onnx"]
    artifact.chmod(0o644)
    for damaged in (content[: len(content) // 2], content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]):
        before = artifact.stat()
        artifact.write_bytes(damaged)
        os.utime(artifact, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert verdicts(changed)[TARGET][0] == {"stale"}
    command(changed.root, "export", TARGET, tmp_path / "out", status=1)
    artifact.write_bytes(content)
    weights.unlink()
    onnx.save(subjects.model(changed.task, Flaws(scramble=1)), weights)
    assert verdicts(changed)[TARGET][0] == {"stale"}


def retrain(project, flaws):
    (project.root / project.model["onnx"]).unlink()
    project.add_model(project.model["onnx"], subjects.model(project.task, flaws))


def drop_hard_images(project):
    """Those with a blue cell, which the new weights no longer see."""
    retrain(project, Flaws(gains=(1, 1, 0)))
    hard = [index for index in HELD_OUT if any(cell[2] == 2 for cell in subjects.objects(project.task, index))]
    for index in hard[: HOLDOUT - 8]:
        (project.root / project.model["holdout"] / f"{index}.png").unlink()


def drop_labels(project):
    retrain(project, Flaws(gains=(1, 1, 0)))
    del project.model["labels"]


def relabel(project, indices, shift=0):
    if labels := subjects.write_labels(project.task, project.root.parent, indices, shift):
        remove(project.root / project.model["labels"])
        shutil.move(labels, project.root / project.model["labels"])


def misdecode(project):
    wrong = {"text": {"characters": "bac"}, "classification": {"function": "data/turn.py:turn"}}
    wrong |= dict.fromkeys(("segmentation", "multilabel", "depth"), wrong["classification"])
    Path(project.root / "data/turn.py").write_text("def turn(outputs):\n    return [*outputs.values()][0][:, ::-1]\n")
    project.model["task"] |= wrong.get(project.task, {"box_frame": [48, 48]})


def preprocess(**keys):
    return lambda project: project.model.setdefault("preprocess", {}).update(keys)


DAMAGES = {
    "weights": lambda project: retrain(project, Flaws(scramble=1)),
    "class order": lambda project: retrain(project, Flaws(order=(1, 0, 2), mirrored=project.task == "pose")),
    "scaling": preprocess(mean=0, std=1),
    "colour": preprocess(color="bgr"),
    "decoder": misdecode,
    "labels": lambda project: relabel(project, HELD_OUT, shift=1),
    "hard images": drop_hard_images,
    "no labels": drop_labels,
}


@pytest.mark.parametrize(
    ("task", "damage"),
    [
        (task, damage)
        for task in task_names()
        for damage in (DAMAGES if task in LABELLED else ("weights", "colour"))
        # That model has one class, of every colour.
        if (task, damage) != ("pose", "colour")
    ],
)
def test_a_float_model_that_got_worse_fails_or_without_labels_is_called_out(changed, damage):
    DAMAGES[damage](changed)
    changed.write_params(changed.params)
    reproduce(changed)
    changed.commit()
    reasons, notes = verdicts(changed)[TARGET]
    assert reasons if changed.task in LABELLED else "uncompared" in notes or reasons


def test_a_harmless_change_passes(changed):
    """New weights that are as good, more images, and another seed."""
    # A distance moves with every weight, so 0.01 would be a real loss there: a seventh more error.
    retrain(changed, Flaws(scramble=0.003 if changed.task == "depth" else 0.01))
    more = range(HOLDOUT + 12)
    shutil.rmtree(changed.root / changed.model["holdout"])
    subjects.write_pictures(changed.task, changed.root / changed.model["holdout"], more)
    relabel(changed, more)
    changed.model |= {"seed": 1, "samples": 20}
    changed.write_params(changed.params)
    assert reproduce(changed)
    assert verdicts(changed)[TARGET][0] == set()
