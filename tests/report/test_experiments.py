"""Comparing recipes with real DVC, by the commands of docs/report.md."""

import csv
import json
import re
import shlex

import numpy as np
import pytest

from tests.support.models import parse
from tests.support.project import REPOSITORY, Project

pytestmark = pytest.mark.pipeline

LOCAL = {"EDGEKILN_RUNTIME": "local"}
DETECTOR = """yolo (float[1, 3, 32, 32] image) => (float[1, 6, 16] columns) {
    a = Conv <strides = [8, 8]> (image, stem)
    b = Reshape(a, flat)
    c = Sigmoid(b)
    d = Mul(c, scale)
    columns = Add(d, origin)
}"""


def documented(start):
    """The first command in the docs that starts so."""
    page = (REPOSITORY / "docs/report.md").read_text(encoding="utf-8")
    return shlex.split(re.search(rf"^{re.escape(start)}.*", page, re.MULTILINE)[0], comments=True)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """HEAD quantizes a channel at a time, and the workspace holds an experiment that does not, and fails its gate."""
    project = Project(tmp_path_factory.mktemp("experiments") / "project")
    centres = np.stack(np.meshgrid(np.arange(4), np.arange(4))).reshape(2, 16) * 8 + 4
    model = parse(
        DETECTOR,
        stem=(6, 3, 8, 8),
        flat=np.array([1, 6, 16]),
        scale=np.array([[2], [2], [12], [12], [1], [1]], "f4"),
        origin=np.pad(centres, [(0, 4), (0, 0)]).astype("f4"),
    )
    settings = {"onnx": project.add_model("data/m.onnx", model), "images": project.add_images("data/images", 15)}
    target = {"model": "yolo", "method": "minmax", "keep_float": [], "op_types": ["Conv"]}
    project.write_params(
        {
            "models": {"yolo": settings | {"task": {"type": "detection", "format": "yolov8"}}},
            "quantize": {"yolo-int8": target},
            "gates": {"yolo-int8": {"sqnr_db": {"min": 20}}},
        }
    )
    project.init_dvc()
    project.repro(env=LOCAL)
    project.commit()
    project.head = project.metrics("yolo-int8")
    project.run(*documented("dvc exp run -S"), "-S", "gates.yolo-int8.sqnr_db.min=119", "-n", "single", env=LOCAL)
    return project


def test_metrics_diff_shows_what_an_experiment_changed(swept):
    before, after = swept.head["sqnr_db"], swept.metrics("yolo-int8")["sqnr_db"]
    rows = [line.replace("|", " ").split() for line in swept.run(*documented("dvc metrics diff")).stdout.splitlines()]
    assert rows[0] == ["Path", "Metric", "HEAD", "workspace", "Change"]
    [row] = [row for row in rows if row[:2] == ["metrics/yolo-int8.json", "sqnr_db"]]
    assert list(map(float, row[2:])) == pytest.approx([before, after, after - before])


def test_a_failed_gate_keeps_the_experiment_and_fails_the_comment(swept):
    assert "single" in swept.dvc("exp", "list").stdout
    checked = swept.edgekiln("check", "--md", check=False)
    assert checked.returncode == 1
    assert (
        f"| yolo-int8 | sqnr_db | {swept.metrics('yolo-int8')['sqnr_db']:g} | - | min 119 | ❌ FAIL |" in checked.stdout
    )
    assert "settings have changed" not in checked.stdout


def test_plots_show_each_output_and_each_class_for_both_revisions(swept):
    drawn = json.loads(swept.run(*documented("dvc plots diff"), "--json").stdout)
    assert "errors" not in drawn
    outputs, classes = (drawn["data"][f"plots/yolo-int8/{name}.json"][0]["content"] for name in ("outputs", "classes"))
    assert "<DVC_METRIC" not in json.dumps(classes)
    assert {(row["rev"], row["output"]): row["sqnr_db"] for row in outputs["data"]["values"]} == {
        ("HEAD", "columns"): swept.head["sqnr_db"],
        ("workspace", "columns"): swept.metrics("yolo-int8")["sqnr_db"],
    }
    by_class = [row["ap"] for row in classes["data"]["values"] if row["rev"] == "HEAD"]
    assert np.mean(by_class) == pytest.approx(swept.head["agreement"], abs=0.01)
    assert (classes["encoding"]["y"]["field"], classes["layer"][0]["encoding"]["x"]["field"]) == ("class", "ap")


def test_the_table_of_experiments_fits_a_terminal(swept):
    rows = list(csv.DictReader(swept.run(*documented("dvc exp show"), "--csv").stdout.splitlines()))
    [row] = [row for row in rows if row["Experiment"] == "single"]
    assert float(row["sqnr_db"]) == swept.metrics("yolo-int8")["sqnr_db"]
    assert row["quantize.yolo-int8.per_channel"] == "False"
    assert max(map(len, swept.run(*documented("dvc exp show")).stdout.splitlines())) <= 120
