import numpy as np
import pytest

from stages.lib.convert.compare import lined_up
from stages.lib.declare.errors import UserError
from stages.lib.graph.difference import Difference
from stages.lib.scoring.comparison import _difference
from stages.lib.step import parallel
from tests.support.models import classifier, parse
from tests.support.scripted import details, evaluate, write

VALUES = np.random.default_rng(0).random((6, 30, 5))


def test_the_metrics_are_those_of_the_worst_output(project):
    reference = {"good": VALUES * 1000, "bad": VALUES}
    candidate = {"good": VALUES * 1001, "bad": VALUES * 1.1}
    metrics = evaluate(project, reference, candidate)
    assert list(metrics)[:4] == ["size_bytes", "sqnr_db", "cosine", "max_abs_diff"]
    assert (metrics["sqnr_db"], metrics["max_abs_diff"]) == (20, pytest.approx(VALUES.max(), abs=1e-3))
    assert {row["output"]: row["sqnr_db"] for row in project.read_json("plots/t/outputs.json")} == {
        "good": 60,
        "bad": 20,
    }
    assert evaluate(project, reference, candidate, task={"outputs": ["good"]})["sqnr_db"] == 60


@pytest.mark.parametrize("error", [0, 1e-6, 0.3, 1e6, np.nan, np.inf])
@pytest.mark.parametrize("scale", [0, 1e-25, 1, 1e25])
def test_the_quick_difference_equals_the_plain_one(scale, error):
    values = np.random.default_rng(0).standard_normal((2, 7, 301)).astype("f4")
    with np.errstate(all="ignore"):
        reference, candidate = values[0].T * np.float32(scale), (values[0] + values[1] * error).T * np.float32(scale)
    quick, plain = _difference("y", reference, candidate), Difference().add(reference, candidate)
    for figure in ("sqnr_db", "cosine", "max_abs_diff"):
        assert getattr(quick, figure) == pytest.approx(getattr(plain, figure), rel=1e-6, abs=0)


def test_a_function_says_what_to_compare(project):
    write(project, "data/mine.py", "def unit(outputs):\n    return {'unit': outputs['y'] / outputs['y'].max()}\n")
    metrics = evaluate(project, {"y": VALUES}, {"y": VALUES * 2}, task={"function": "data/mine.py:unit"})
    assert metrics["max_abs_diff"] == 0


def test_a_constant_output_is_a_collapse(project):
    assert evaluate(project, {"y": VALUES}, {"y": VALUES[[0] * 6]})["collapsed"] == "constant output"


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_a_dead_channel_is_a_collapse_that_the_overall_error_hides(project, axes):
    mixed = VALUES * [640, 640, 640, 640, 1]
    metrics = evaluate(project, {"y": mixed.transpose(axes)}, {"y": (mixed / 2.5).round().transpose(axes) * 2.5})
    assert metrics["sqnr_db"] > 50
    assert metrics["collapsed"] == "1 of 5 channels of y are constant"


def test_an_artifact_of_another_shape_is_refused(project):
    with pytest.raises(UserError, match=r"output y has shape \[1, 5, 30\], and the float model's has \[1, 30, 5\]"):
        evaluate(project, {"y": VALUES}, {"y": VALUES.transpose(0, 2, 1)})


def picking(scores="Add(f, noise)", places="Identity(at)", largest=1, noise=0.0):
    """The 40 largest values of a picture and their places, beside the picture itself."""
    text = f"""g (float[1, 3, 8, 8] x) => (float[1, 40] top, int64[1, 40] place, float[1, 3, 8, 8] map) {{
        f = Flatten(x)  scores = {scores}  top, at = TopK <largest = {largest}> (scores, k)
        place = {places}  map = Identity(x)
    }}"""
    random = np.random.default_rng(0)
    jolts = random.standard_normal((2, 192)).astype("f4")
    return parse(text, k=np.array([40]), noise=jolts[0] * np.float32(0.1) + jolts[1] * np.float32(noise))


@pytest.mark.parametrize(
    ("changes", "passes"), [({"noise": 0.005}, True), ({"places": "Neg(at)"}, False), ({"largest": 0}, False)]
)
def test_rows_that_a_top_k_picks_are_paired_before_they_are_compared(project, changes, passes):
    model = {"onnx": project.add_model("data/m.onnx", picking()), "holdout": project.add_images("data/val", 4)}
    project.write_params({"models": {"m": model}, "quantize": {"t": {"model": "m", "mode": "dynamic"}}})
    (project.root / "artifacts/t").mkdir(parents=True)
    project.add_model("artifacts/t/model.onnx", picking(**changes))
    write(project, "artifacts/t/provenance.json", '{"stage": "quantize", "files": {}}')
    project.run_stages("plan@m", "prepare@m", "evaluate@t")
    assert project.read_json("build/models/m/graph/interface.json")["picked"] == ["top", "place"]
    assert (project.metrics("t")["sqnr_db"] > 30) if passes else (project.metrics("t")["sqnr_db"] < 15)


@pytest.mark.parametrize(("kept", "is_close"), [(18, True), (10, False), (0, False)])
def test_only_a_few_picked_rows_may_be_missing(kept, is_close):
    rows = VALUES[0, :20].astype("f4") + 1
    expected, given = lined_up({"rows": rows}, {"rows": rows[:kept][::-1]}, ["rows"])
    assert (_difference("rows", expected["rows"], given["rows"]).sqnr_db > 15) == is_close


@pytest.mark.parametrize(("row", "value", "is_close"), [(15, 50, True), (0, 50, False), (15, np.nan, False)])
def test_a_weak_row_may_be_another_but_not_a_leading_one(row, value, is_close):
    rows = VALUES[0, :20].astype("f4") + 1
    changed = np.where(np.arange(20)[:, None] == row, np.float32(value), rows)
    expected, given = lined_up({"rows": rows}, {"rows": changed}, ["rows"])
    assert (_difference("rows", expected["rows"], given["rows"]).sqnr_db > 15) == is_close


def test_results_do_not_depend_on_the_number_of_threads(project, monkeypatch):
    model = {"onnx": project.add_model("data/m.onnx", classifier()), "images": project.add_images("data/images", 40)}
    project.write_params(
        {"models": {"m": model | {"task": {"type": "classification"}}}, "quantize": {"t": {"model": "m"}}}
    )
    project.build()
    results = []
    for workers in (1, 5):
        monkeypatch.setattr(parallel, "worker_count", lambda workers=workers: workers)
        project.run_stages("evaluate@t")
        results.append((project.metrics("t"), details(project)))
    assert results[0] == results[1]
