"""What is said of an artifact whatever its gates."""

import html
import re
import shutil

import numpy as np
import pytest

from stages.lib.core.metrics import DIFFERENCES
from stages.lib.core.notices import score_notices
from stages.report.gates import notices
from stages.report.settings import ReportSettings
from stages.tasks.detection.settings import DetectionTask
from tests.review.labelled import new_project
from tests.support.scripted import evaluate, write


@pytest.mark.parametrize(
    ("metrics", "kinds"),
    [
        ({"map": 1.9, "float_map": 34.0, "margin": 2.5}, ["loss"]),
        ({"map": 28.4, "float_map": 29.9, "margin": 0.7}, ["loss"]),
        ({"map": 28.4, "float_map": 29.9, "margin": 1.6}, []),
        ({"map": 59.0, "float_map": 60.0, "margin": 0.2}, []),
        ({"agreement": 40.0, "margin": 9.0, "sqnr_db": 32.0}, ["loss"]),
        ({"agreement": 65.0, "margin": 20.0, "sqnr_db": 6.0}, []),
        ({"sqnr_db": 6.0}, ["loss"]),
        ({"sqnr_db": 15.0}, []),
        ({"map": 0.0, "float_map": 34.0, "collapsed": "no detections"}, ["collapsed"]),
    ],
)
def test_a_loss_is_called_out_when_it_is_large_and_beyond_chance(metrics, kinds):
    found = score_notices("t", metrics, (*DetectionTask.metrics, *DIFFERENCES), "Try this.")
    assert [notice.kind for notice in found] == kinds
    assert all(notice.message.endswith(" Try this.") for notice in found)


def called_out(project, name):
    """By `check`. The report must say the same."""
    project.run_stage("report")
    settings = ReportSettings.from_json(project.read_json("build/config/report.json")["settings"])
    found = {notice.kind: notice.message for notice in notices(settings, name, project.metrics(name))}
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
    assert message in capsys.readouterr().err


def test_a_gate_on_one_labelled_image_is_called_out(tmp_path):
    project = new_project(tmp_path / "project")
    write(project, "data/labels.csv", "p0.png,0\n")
    project.build("a")
    assert "rest on only 1 labelled image(s), of 30" in called_out(project, "a")["few_labels"]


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
    settings = ReportSettings.from_json(project.read_json("build/config/report.json")["settings"])
    scores = {"top1": 80.0, "float_top1": 80.0}
    assert notices(settings, "a", scores | {"margin": 4.9}) == []
    drop, regression = notices(settings, "a", scores | {"margin": 5.1})
    assert "`max_drop: 5` on top1 is finer than the holdout can resolve, which is ±5.1" in drop.message
    assert "`max_regression: 5`" in regression.message
