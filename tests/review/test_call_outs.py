"""What is said of an artifact whatever its gates."""

import html
import json
import re
import shutil

import numpy as np
import pytest

from stages.lib.declare.metrics import DIFFERENCES
from stages.lib.declare.notices import score_notices
from stages.tasks.detection.settings import DetectionTask
from stages.tasks.embedding.settings import EmbeddingTask
from tests.review.labelled import new_project
from tests.support.models import parse
from tests.support.scripted import evaluate, write


@pytest.mark.parametrize(
    ("metrics", "kinds"),
    [
        ({"map": 1.9, "float_map": 34.0, "margin": 2.5}, ["loss"]),
        ({"map": 28.4, "float_map": 29.9, "margin": 0.7}, ["loss"]),
        ({"map": 28.4, "float_map": 29.9, "margin": 1.6}, []),
        ({"map": 59.0, "float_map": 60.0, "margin": 0.2}, []),
        ({"agreement": 40.0, "margin": 9.0, "sqnr_db": 32.0}, ["loss"]),
        ({"agreement": 65.0, "margin": 20.0, "sqnr_db": 16.0}, []),
        ({"agreement": 63.0, "margin": 20.0, "sqnr_db": 5.0}, ["loss"]),
        ({"map": 30.0, "float_map": 34.0, "margin": 9.0, "sqnr_db": 5.0}, ["loss"]),
        ({"map": 34.0, "float_map": 34.0, "margin": 0.5, "sqnr_db": 5.0}, []),
        ({"sqnr_db": 14.0}, ["loss"]),
        ({"sqnr_db": 15.0}, []),
        ({"map": 0.0, "float_map": 34.0, "collapsed": "no detections"}, ["collapsed"]),
    ],
)
def test_a_loss_is_called_out_when_it_is_large_and_beyond_chance(metrics, kinds):
    found = score_notices("t", metrics, (*DetectionTask.metrics, *DIFFERENCES), "Try this.")
    assert [notice.kind for notice in found] == kinds
    assert all(notice.fails and notice.message.endswith(" Try this.") for notice in found)


def test_a_less_telling_metric_counts_where_the_first_cannot_vouch():
    def failed(task, metrics, accepted=()):
        return any(each.fails for each in score_notices("t", metrics, (*task.metrics, *DIFFERENCES), "", accepted))

    assert failed(EmbeddingTask, {"agreement": 99.0, "margin": 1.0, "sqnr_db": 2.0})
    one_label = {"map": 90.0, "float_map": 90.0, "labelled": 1, "samples": 300, "agreement": 40.0}
    assert failed(DetectionTask, one_label, {"map"}) and not failed(DetectionTask, one_label, {"agreement"})


@pytest.mark.parametrize(
    ("metrics", "kind"),
    [
        ({"size_bytes": 2500, "float_size_bytes": 1000}, "larger"),
        ({"map": 28.0, "float_map": 30.0, "margin": 4.0, "samples": 30, "labelled": 30}, "small_holdout"),
        ({"sqnr_db": 30.0, "samples": 1}, "small_holdout"),
    ],
)
def test_a_call_out_fails_nothing(metrics, kind):
    [notice] = score_notices("t", metrics, (*DetectionTask.metrics, *DIFFERENCES), "")
    assert (notice.kind, notice.fails) == (kind, False)


def called_out(project, name):
    """By `check`. The report must say the same."""
    project.run_stage("report")
    found = {notice.kind: notice.message for notice in project.verdict(name).notices}
    page = html.unescape(re.sub("</?code>", "`", (project.root / "report/index.html").read_text()))
    assert all(message in page for message in found.values())
    return found


def test_a_loss_reaches_the_stages_output_and_the_report(project, capsys):
    right = np.eye(3)[np.arange(30) % 3]
    labels = write(project, "data/labels.csv", "".join(f"{index}.png,{index % 3}\n" for index in range(30)))
    damaged = np.vstack([right[:15], np.roll(right[15:], 1, axis=1)])
    evaluate(project, {"y": right}, {"y": damaged}, labels=labels, task={"type": "classification"})
    message = called_out(project, "t")["loss"]
    assert message.startswith("it has clearly lost accuracy: top1 is 50, and the float model's is 100. List the nodes")
    assert message.partition(" List the nodes")[0] in capsys.readouterr().err


def test_a_gate_on_one_labelled_image_is_called_out(tmp_path):
    project = new_project(tmp_path / "project")
    write(project, "data/labels.csv", "p0.png,0\n")
    project.build("a")
    assert "rest on only 1 labelled image(s), of 30" in called_out(project, "a")["few_labels"]
    assert "has nothing for 29 of 30 holdout images" in called_out(project, "a")["left_out"]


def test_holdout_images_that_were_calibrated_on_are_called_out(tmp_path):
    project = new_project(tmp_path / "project")
    project.params["models"]["net"]["images"] = project.add_images("data/train", 4)
    project.params["quantize"]["b"] = {"model": "net", "keep_float": []}
    for index in range(3):
        shutil.copy(project.root / f"data/val/p{index}.png", project.root / f"data/train/copy{index}.png")
    project.write_params(project.params)
    project.build()
    assert called_out(project, "b")["overlap"].startswith("3 of its 30 holdout samples were also calibrated on")
    assert "overlap" not in called_out(project, "a")


def test_the_ids_follow_content_and_not_names(tmp_path):
    project = new_project(tmp_path / "project")

    def ids():
        project.build("a")
        return [project.metrics("a")[key] for key in ("samples", "holdout_id", "source_id")]

    first, model = ids(), project.params["models"]["net"]
    (project.root / "data/val").rename(project.root / "data/test")
    model["holdout"] = "data/test"
    project.write_params(project.params)
    assert ids() == first
    write(
        project, "data/labels.csv", (project.root / "data/labels.csv").read_text().replace("\np3.png,0", "\np3.png,1")
    )
    shutil.copy(project.root / "data/other.onnx", project.root / "data/net.onnx")
    assert [now == before for now, before in zip(ids(), first, strict=True)] == [True, False, False]


def test_a_limit_finer_than_the_margin_is_called_out(tmp_path):
    project = new_project(tmp_path / "project")
    project.run_stages()

    def notices(margin):
        write(project, "metrics/a.json", json.dumps({"top1": 80.0, "float_top1": 80.0, "margin": margin}))
        return project.verdict("a").notices

    assert notices(4.9) == []
    drop, regression = notices(5.1)
    assert "`max_drop: 5` on top1 is finer than the holdout can resolve, which is ±5.1" in drop.message
    assert "`max_regression: 5`" in regression.message


NORMALISING = "g (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y) { a = Sub(x, m)  b = Div(a, s)  y = Conv(b, w) }"
PLAIN = "g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Mul(x, m) }"
ROOT = "g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { a = Relu(x)  b = Sub(a, m)  y = Sqrt(b) }"


@pytest.mark.parametrize(
    ("graph", "m", "settings", "kind"),
    [
        (PLAIN, 0.9, {}, None),
        (PLAIN, 0.9, {"holdout": None}, "synthetic"),
        (PLAIN, 200, {"task": {"type": "image"}}, "clipped"),
        (PLAIN, 0, {}, "constant"),
        (ROOT, 0.3, {}, "float_nan"),
        (PLAIN, 0.9, {"preprocess": {"mean": 0.45, "std": 0.22}}, "feeding"),
        (NORMALISING, 114, {}, "feeding"),
        (NORMALISING, 114, {"preprocess": {"std": 1}}, None),
        (PLAIN, 0.9, {"unconfirmed": ["preprocess"]}, "unconfirmed"),
    ],
)
def test_a_doubt_is_stored_and_fails_the_target_whatever_its_gates(project, graph, m, settings, kind):
    weights = {"s": np.float32(58), "w": (4, 3, 1, 1)} if graph == NORMALISING else {}
    model = {"onnx": project.add_model("data/m.onnx", parse(graph, m=np.float32(m), **weights))}
    model |= {"holdout": project.add_images("data/val", 4)} | settings
    project.write_params(
        {
            "models": {"m": {key: value for key, value in model.items() if value}},
            "quantize": {"t": {"model": "m", "mode": "fp16"}},
            "gates": {"t": {"sqnr_db": {"min": -120}}},
        }
    )
    project.build()
    found = project.verdict("t")
    assert (found.passed, [each.kind for each in found.notices if each.fails]) == (not kind, [kind] * bool(kind))
    assert not kind or kind in called_out(project, "t")


@pytest.mark.parametrize(("images", "shown"), [(None, [True, False]), (True, [True, True]), (False, [False, False])])
def test_the_page_for_sharing_has_no_holdout_picture_unless_asked(tmp_path, images, shown):
    project = new_project(tmp_path / "project")
    project.write_params(project.params | ({} if images is None else {"report": {"images": images}}))
    project.build("a")
    project.run_stage("report")
    pages = [(project.root / f"report/{name}.html").read_text() for name in ("index", "shared")]
    assert [bool(re.search(r"data:image|p\d+\.png", page)) for page in pages] == shown
    assert all("Top-1" in page for page in pages)
