"""The comparison with the base, and the comment that `check` writes."""

import json
import re

import numpy as np
import pytest

from edgekiln.review.base import Revision
from edgekiln.review.tables import as_text
from tests.host.team import clone_of, use_remote
from tests.review.labelled import IMAGES, add_image, channel_picker, edgekiln, write_labels
from tests.support.models import parse
from tests.support.project import Project


def reasons(project, *options):
    status, printed = edgekiln(project, "check", "--json", *options)
    found = {name: [each["kind"] for each in v["reasons"]] for name, v in json.loads(printed)["targets"].items()}
    assert status == any(found.values())
    return found


@pytest.mark.pipeline
def test_damaged_weights_fail_against_their_base(labelled, tmp_path):
    labelled.run("git", "switch", "-qc", "retrain")
    labelled.add_model("data/net.onnx", channel_picker((0, 1, 1)))
    printed = edgekiln(labelled, "check", "--against", "main")[1]
    assert "data has changed" in printed and "no change to its inputs" not in printed
    status, printed = edgekiln(labelled, "build")
    assert (status, printed.splitlines()[-1]) == (0, "2 of 2 targets failed. 1 of 2 gates failed.")
    assert "top1 is clearly worse than at main" in (labelled.root / "report/index.html").read_text()
    assert reasons(labelled) == {"a": ["gate"], "b": ["regression"]}

    labelled.commit()
    status, comment = edgekiln(labelled, "check", "--md")
    assert (status, comment.splitlines()[0]) == (1, "### edgekiln: 2 of 2 targets failed. 1 of 2 gates failed.")
    assert "| a | top1 | 66.67 | 100 | max_regression 5 | ❌ FAIL | 33.33 worse than main |" in comment
    assert "| b at main | 100 (float 100) |" in comment
    assert "❌ **b**: top1 is clearly worse than at main: 66.67, against 100." in comment
    assert "a: changed since main: weights." in comment

    labelled.run("git", "clone", "-q", "--depth", "1", labelled.root.as_uri(), tmp_path / "shallow")
    shallow = Project(tmp_path / "shallow")
    shallow.run("git", "remote", "set-head", "origin", "--delete")
    (shallow.root / "data").rmdir()
    assert reasons(shallow) == {"a": ["no_base", "gate"], "b": ["no_base"]}
    assert reasons(shallow, "--against", "HEAD") == {"a": [], "b": []}

    labelled.params["gates"] = {"a": {"top1": {"min": 60}}, "b": {"top1": {"max_drop": 50}}}
    labelled.write_params(labelled.params)
    assert reasons(labelled) == {"a": [], "b": ["regression"]}


@pytest.mark.pipeline
def test_removing_the_hard_images_hides_no_regression(labelled):
    labelled.add_model("data/net.onnx", channel_picker((0, 1, 1)))
    for index in range(2, IMAGES, 3):
        (labelled.root / f"data/val/p{index}.png").unlink()
    assert edgekiln(labelled, "build")[0] == 0
    assert labelled.metrics("b")["top1"] == 100
    assert reasons(labelled) == {"a": ["gate"], "b": ["incomparable"]}


@pytest.mark.pipeline
def test_a_new_name_hides_no_regression(labelled):
    labelled.add_model("data/net.onnx", channel_picker((0, 1, 1)))
    target = {"model": "new", "mode": "fp16"}
    labelled.params = {"models": {"new": labelled.params["models"]["net"]}, "quantize": {"c": target}}
    labelled.write_params(labelled.params)
    assert edgekiln(labelled, "build", "c")[0] == 0
    assert reasons(labelled, "c") == {"c": ["regression"]}


@pytest.mark.pipeline
def test_other_images_and_settings_are_named(labelled):
    add_image(labelled, IMAGES)
    labelled.params["quantize"]["a"]["per_channel"] = False
    labelled.write_params(labelled.params)
    assert edgekiln(labelled, "build", "a")[0] == 0
    printed = edgekiln(labelled, "check")[1]
    assert "a: changed since HEAD: holdout images or labels, settings. On the 30 samples that they share" in printed
    assert "pass     no worse than HEAD on the 30 samples that they share" in printed
    assert "scored on different images, so compare scores only within one: a; b." in printed
    del labelled.params["gates"]
    labelled.write_params(labelled.params)
    assert reasons(labelled, "a") == {"a": []}
    with (labelled.root / "docker/onnx/requirements.txt").open("a") as lock:
        lock.write("# edited\n")
    assert "toolchain" in json.loads(edgekiln(labelled, "check", "--json")[1])["base"]["a"]["changed"]


def with_new_labels(project, hard=0):
    """As many images again, of which the first `hard` have a label that no model gives."""
    for index in range(IMAGES, 2 * IMAGES):
        add_image(project, index)
    rows = (f"p{index}.png,{(index + (IMAGES <= index < IMAGES + hard)) % 3}\n" for index in range(2 * IMAGES))
    (project.root / "data/labels.csv").write_text("".join(rows))
    assert edgekiln(project, "build")[0] == 0


@pytest.mark.pipeline
def test_harder_new_images_are_no_regression(labelled):
    with_new_labels(labelled, hard=20)
    assert labelled.metrics("b")["top1"] < 70
    assert reasons(labelled) == {"a": [], "b": []}


@pytest.mark.pipeline
def test_new_images_hide_no_regression_even_in_a_clone_that_has_pulled_nothing(labelled, tmp_path):
    use_remote(labelled, tmp_path / "remote")
    labelled.commit()
    edgekiln(labelled, "build", "--push")
    labelled.run("git", "switch", "-qc", "retrain")
    # Right on all the new images, and wrong on the five darkest of the old.
    weights = {"w": np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1]], "f4"), "least": np.float32(25 / 255 - 1e-3)}
    text = """g (float[1, 3, 8, 8] x) => (float[1, 3] y) { a = GlobalAveragePool(x)  b = Flatten(a)  c = MatMul(b, w)
        m = ReduceMin(b)  d = Sub(m, least)  s = Sign(d)  y = Mul(c, s) }"""
    labelled.add_model("data/net.onnx", parse(text, **weights))
    with_new_labels(labelled)
    expected = {"a": ["gate"], "b": ["regression"]}
    assert reasons(labelled) == expected
    printed = edgekiln(labelled, "check")[1]
    assert (
        "top1 is clearly worse than at main: 83.33, against 100 on the 30 samples that both were scored on" in printed
    )
    assert "16.67 worse than main on the 30 samples that they share" in printed
    labelled.commit()

    clone = clone_of(labelled, tmp_path / "clone")
    assert reasons(clone, "--against", "origin/main") == {"a": ["gate"], "b": ["incomparable"]}
    assert "the remote does not have them. Run `dvc push`" in edgekiln(clone, "check", "--against", "origin/main")[1]
    edgekiln(labelled, "build", "--push")
    assert reasons(clone, "--against", "origin/main") == expected
    assert clone.run("git", "status", "--porcelain").stdout == ""


@pytest.mark.pipeline
def test_wrong_labels_are_not_hidden_by_the_samples_that_kept_theirs(labelled):
    write_labels(labelled, wrong=12)
    assert edgekiln(labelled, "build")[0] == 0
    assert reasons(labelled, "b") == {"b": ["regression"]}


def repository(folder, branch):
    project = Project(folder)
    project.run("git", "init", "-q", "-b", branch)
    assert Revision.usual(project.root) is None
    return project


def new_commit(project):
    project.run("git", "commit", "-q", "--allow-empty", "-m", project.root.name)
    return project.run("git", "rev-parse", "HEAD").stdout.strip()


@pytest.mark.parametrize("default", ["main", "master", "release/stable"])
def test_the_base_is_the_merge_base_with_the_default_branch(tmp_path, default):
    origin = repository(tmp_path / "origin", default)
    new_commit(origin)
    origin.run("git", "clone", "-q", ".", tmp_path / "clone")
    clone = Project(tmp_path / "clone")
    assert new_commit(clone) == Revision.usual(clone.root).commit

    clone.run("git", "reset", "-q", "--hard", "HEAD~")
    forked = new_commit(origin)
    clone.run("git", "fetch", "-q")
    clone.run("git", "switch", "-qc", "feature", f"origin/{default}")
    new_commit(clone), new_commit(origin), clone.run("git", "fetch", "-q")
    assert Revision.usual(clone.root).commit == forked
    clone.run("git", "switch", "-q", "--detach")
    assert Revision.usual(clone.root).commit == forked


@pytest.mark.pipeline
def test_metrics_of_format_1_still_compare(labelled):
    old = {"size_bytes": 300, "top1": 80.0, "float_top1": 81.0, "agreement": 99.0}
    (labelled.root / "metrics/a.json").write_text(json.dumps(old))
    # Another pipeline plans the same images in other bytes.
    lock = labelled.root / "dvc.lock"
    lock.write_text(re.sub(r"(plan/\w+\.json\s+hash: md5\s+md5: )\w+", r"\g<1>" + "f" * 32, lock.read_text()))
    labelled.commit()
    labelled.run("git", "checkout", "-q", "HEAD~1", "--", "metrics", "dvc.lock")
    status, printed = edgekiln(labelled, "check", "a", "--json", "--against", "HEAD")
    review = json.loads(printed)
    assert (status, review["verdicts"][1]["baseline"], review["base"]["a"]["same_images"]) == (0, 80, True)
    assert review["base"]["a"]["changed"] == []


@pytest.mark.pipeline
def test_a_base_with_an_unfinished_merge_fails_the_verdict_but_not_the_report(labelled):
    (labelled.root / "metrics/a.json").write_text("<<<<<<< HEAD")
    labelled.commit()
    labelled.run("git", "checkout", "-q", "HEAD~1", "--", "metrics")
    status, printed = edgekiln(labelled, "run", "report")
    assert (status, "FAIL: a, b: it cannot be compared with its base: metrics/a.json at HEAD" in printed) == (0, True)


@pytest.mark.pipeline
def test_an_unknown_revision_is_a_plain_error(labelled, capsys):
    assert edgekiln(labelled, "check", "--against=--help")[0] == 1
    assert "git knows no revision '--help'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("`x` ~~y~~ *z* $a$", r"\`x\` \~\~y\~\~ \*z\* \$a\$"),
        ("_a_ __b__ max_drop", r"\_a\_ \_\_b\_\_ max_drop"),
        ("#12 GH-3 @you", "\\#^12 GH^-3 @^you"),
        ("https://a.example www.b.example :smile:", "https:^//a.example www^.b.example :^smile:"),
        ("deadbeef 2500000 1.5", "dea^dbeef 2500000 1.5"),
        ("![a](b)\n# c", "\\!\\[a\\](b) \\#^ c"),
    ],
)
def test_text_stays_text_in_markdown(text, expected):
    assert as_text(text) == expected.replace("^", "\N{WORD JOINER}")
