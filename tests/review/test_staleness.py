"""`check` passes only scores that a rebuild would give again."""

import os
import random
import shutil

import pytest

from tests.host.team import clone_of
from tests.review.labelled import IMAGES, add_image, channel_picker, edgekiln, stale, write_labels
from tests.support.project import Project

pytestmark = pytest.mark.pipeline


def report(project):
    assert edgekiln(project, "run", "report")[0] == 0
    return (project.root / "report/index.html").read_text()


def test_a_clone_that_has_pulled_nothing_is_judged_by_the_lock(labelled, tmp_path):
    assert "out of date" not in (labelled.root / "report/index.html").read_text()
    clone = clone_of(labelled, tmp_path / "clone")
    assert stale(clone) == {}
    clone.params["models"]["net"]["onnx"] = "data/other.onnx"
    clone.write_params(clone.params)
    found = stale(clone)
    assert set(found) == {"a", "b"} and "of plan@net have changed" in found["a"]
    status, printed = edgekiln(clone, "check")
    assert (status, "FAIL: a, b: its scores are out of date" in printed) == (1, True)


def test_a_build_that_fails_at_prepare_leaves_stale_scores(labelled):
    model = channel_picker()
    model.graph.node[0].op_type = "Magic"
    labelled.add_model("data/net.onnx", model)
    assert "data has changed since plan@net ran" in stale(labelled)["a"]
    assert edgekiln(labelled, "build")[0] == 1
    assert "plan/source.json has changed since prepare@net ran" in stale(labelled)["a"]
    assert "out of date: 2" in report(labelled)


def test_building_a_sibling_does_not_refresh_a_target(labelled, tmp_path):
    write_labels(labelled, wrong=9)
    status, printed = edgekiln(labelled, "build", "b")
    assert (status, printed.splitlines()[1].split()[:4]) == (0, ["b", "70", "(float", "70)"])
    labelled.commit()
    assert list(stale(labelled)) == ["a"]
    assert "out of date: 1" in report(labelled)
    assert "a" in stale(clone_of(labelled, tmp_path / "clone"))


def test_a_target_that_moves_to_another_section_keeps_none_of_its_scores(labelled):
    params = labelled.params
    params["cut"] = {"b": {"model": params["quantize"].pop("b")["model"]}}
    labelled.write_params(params)
    assert stale(labelled) == {"b": "its scores are out of date: dvc.lock has no record of cut@b. Run `dvc repro`."}
    assert edgekiln(labelled, "build")[0] == 0
    labelled.commit()
    assert (labelled.root / "metrics/b.speed.json").exists()
    assert "latency_ms" not in edgekiln(labelled, "check", "b")[1]
    assert (labelled.root / "report/index.html").read_text().count("speed of float") == 1
    assert stale(labelled) == {}


@pytest.mark.parametrize("path", ["metrics/a.json", "artifacts/a/layers.json", "stages/tasks/classification/scorer.py"])
def test_an_edit_by_hand_is_noticed(labelled, path):
    text = (labelled.root / path).read_text()
    (labelled.root / path).unlink()
    (labelled.root / path).write_text(text + "\n")
    assert list(stale(labelled)) == (["a", "b"] if path.startswith("stages") else ["a"])


def test_a_collapse_fails_with_no_gate(labelled):
    collapsed = channel_picker()
    collapsed.graph.initializer[0].raw_data = bytes(36)
    labelled.params["quantize"]["b"] = {"model": "net", "from": labelled.add_model("data/dead.onnx", collapsed)}
    labelled.write_params(labelled.params)
    assert "FAIL: b: collapsed: constant output" in edgekiln(labelled, "build", "b")[1]
    assert [edgekiln(labelled, "check", name)[0] for name in "ab"] == [0, 1]
    assert edgekiln(labelled, "check")[0] == 1


@pytest.mark.parametrize("recorded", [False, True])
def test_an_artifact_with_other_bytes_fails_whatever_dvc_believes(labelled, recorded):
    path = labelled.root / "artifacts/a/model.onnx"
    before = path.stat()
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + recorded * 10**9))
    if recorded:
        labelled.dvc("commit", "--force", "quantize@a", "evaluate@a", "benchmark@a")
    assert stale(labelled)["a"].startswith("the files in artifacts/a are not those that were built and scored.")


def test_scores_that_a_failed_stage_took_away_fail_but_a_new_target_only_under_strict(labelled):
    labelled.params["quantize"]["new"] = {"model": "net", "mode": "fp16"}
    labelled.write_params(labelled.params)
    assert [edgekiln(labelled, "check", "new", *option)[0] for option in ([], ["--strict"])] == [0, 1]
    for path in labelled.root.glob("metrics/b.*"):
        path.unlink()
    assert "metrics/b.json is not what evaluate@b wrote" in stale(labelled)["b"]


def test_without_a_lock_nothing_is_known(labelled):
    (labelled.root / "dvc.lock").write_text("<<<<<<< HEAD")
    assert set(stale(labelled)) == {"a", "b"}


def rebuilt_metrics(project, folder):
    shutil.rmtree(folder, ignore_errors=True)
    fresh = Project(folder)
    shutil.copytree(project.root / "data", folder / "data", dirs_exist_ok=True)
    fresh.write_params(project.params)
    fresh.build()
    return {name: fresh.metrics(name) for name in "ab"}


def random_edit(project, chance):
    model, targets = project.params["models"]["net"], project.params["quantize"]
    broken = channel_picker()
    broken.graph.node[0].op_type = "Magic"
    chance.choice(
        [
            lambda: write_labels(project, wrong=chance.randrange(10)),
            lambda: add_image(project, IMAGES + chance.randrange(IMAGES)),
            lambda: project.add_model(
                "data/net.onnx", chance.choice([channel_picker(), channel_picker((1, 0, 2)), broken])
            ),
            lambda: model.update(onnx=chance.choice(["data/net.onnx", "data/other.onnx"])),
            lambda: model.update(holdout_samples=chance.randrange(20, 30)),
            lambda: model.update(preprocess={"std": chance.choice([128, 255])}),
            lambda: targets[chance.choice("ab")].update(mode=chance.choice(["dynamic", "fp16"])),
        ]
    )()
    project.write_params(project.params)


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 3), *(pytest.param(seed, 15, marks=pytest.mark.slow) for seed in range(1, 5))]
)
def test_after_any_edits_and_builds_a_pass_means_that_a_rebuild_agrees(labelled, tmp_path, seed, rounds):
    chance, outcomes = random.Random(seed), set()

    def judge():
        expected = None
        for name in "ab":
            passed = edgekiln(labelled, "check", name)[0] == 0
            outcomes.add(passed)
            if passed:
                expected = expected or rebuilt_metrics(labelled, tmp_path / "fresh")
                assert labelled.metrics(name) == expected[name]

    for _ in range(rounds):
        random_edit(labelled, chance)
        judge()
        edgekiln(labelled, "build", chance.choice(["evaluate@a", "a", "b", "plan", "prepare", "quantize", "net"]))
        judge()
    assert outcomes == {True, False}


def test_another_model_does_not_block_the_first_ones_export(labelled, tmp_path):
    labelled.add_images("data/second", 3)
    second = {"onnx": labelled.add_model("data/second.onnx", channel_picker()), "holdout": "data/second"}
    labelled.params["models"]["second"] = second
    labelled.params["quantize"]["c"] = {"model": "second", "mode": "fp16"}
    labelled.write_params(labelled.params)
    assert stale(labelled) == {}
    assert edgekiln(labelled, "export", "b", str(tmp_path / "deploy"))[0] == 0
    add_image(labelled, IMAGES)
    assert stale(labelled).keys() == {"a", "b"}
