import json

import pytest

from edgekiln.cli import main
from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import AGREEMENT, LATENCY, SIZE
from stages.tasks.classification.settings import TOP1
from stages.tasks.detection.settings import MAP
from stages.verdict.base import Base
from stages.verdict.verdict import judge
from tests.support.scripted import add_stages, write

DECLARED = {metric.name: metric for metric in (TOP1, SIZE, AGREEMENT, LATENCY)}
METRICS = {"size_bytes": 2500000, "top1": 23.48, "float_top1": 24.48, "margin": 1.0, "agreement": 90.0, "sqnr_db": 20.0}
SPEED = {"latency_ms": 12.0, "float_latency_ms": 10.0, "speedup": 0.833, "slowest_ops": "ConvInteger 80%, <b>|@x 9%"}


@pytest.mark.parametrize(
    ("metric", "bound", "passing", "failing"),
    [
        ("top1", "min", 23.48, 23.49),
        ("size_bytes", "max", 2500000, 2499999),
        ("top1", "max_drop", 1.0, 0.99),
        ("top1", "max_drop", 1.0, 0),
        ("agreement", "max_drop", 10, 9.9),
        ("latency_ms", "max_drop", 2, 1.9),
    ],
)
def test_a_bound_is_met_at_its_very_value(metric, bound, passing, failing):
    outcomes = [
        judge("t", DECLARED[metric], bound, limit, METRICS | SPEED, Base()).passed for limit in (passing, failing)
    ]
    assert outcomes == [True, False]


def test_what_was_not_measured_fails():
    assert not judge("t", MAP, "min", 0, METRICS, Base()).passed
    assert judge("t", MAP, "min", 0, {}, Base()).note.startswith("not built")


def configure(project, gates, **target):
    for name in ("m.onnx", "labels.csv", "val/0.png"):
        write(project, f"data/{name}", "")
    model = {"onnx": "data/m.onnx", "images": "data/val", "task": {"type": "classification"}}
    project.write_params(
        {
            "models": {"m": model | {"labels": "data/labels.csv"}, "bare": model},
            "cut": {"body": {"model": "m"}},
            "quantize": {"int8": {"model": "m", **target}, "other": {"model": "bare"}},
            "gates": gates,
        }
    )


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        ({"int9": {"top1": {"min": 1}}}, "no target of this name. Did you mean 'int8'"),
        ({"int8": {"top_1": {"min": 1}}}, r"params.yaml:\d+.*no metric 'top_1'. Did you mean 'top1'"),
        ({"int8": {"map": {"min": 1}}}, "no metric 'map'"),
        ({"other": {"top1": {"min": 1}}}, "needs the model's `labels`"),
        ({"body": {"latency_ms": {"max": 1}}}, "no metric 'latency_ms'"),
        ({"int8": {"sqnr_db": {"max_drop": 1}}}, "no float sqnr_db to drop from"),
        ({"int8": {"top1": {"min": 2, "max": 1}}}, "nothing could pass"),
        ({"int8": {"top1": {}}}, "a gate needs"),
    ],
)
def test_a_gate_that_cannot_work_stops_configure(project, gates, message):
    configure(project, gates)
    with pytest.raises(UserError, match=message):
        project.run_stages()


@pytest.fixture
def check(project, monkeypatch, capfd):
    """The metrics are written here and not built, so the lock is left aside."""
    add_stages(project)
    monkeypatch.setattr("edgekiln.review.gather.stale_targets", lambda *_: {})
    monkeypatch.chdir(project.root)
    for name in ("int8", "other", "body"):
        write(project, f"metrics/{name}.json", json.dumps(METRICS))

    def run(*arguments):
        capfd.readouterr()
        return main(["check", *arguments]), "".join(capfd.readouterr())

    return run


@pytest.mark.pipeline
def test_check_goes_by_the_params_as_they_are_now(project, check):
    configure(project, {"int8": {"top1": {"max_drop": 1}, "size_bytes": {"max": 3000000}}})
    status, output = check()
    assert (status, output.splitlines()[-1]) == (0, "3 of 3 targets passed. 2 of 2 gates passed.")

    configure(project, {"int8": {"top1": {"max_drop": 0.5}, "size_bytes": {"max": 3000000}}})
    status, output = check()
    assert status == 1
    assert output.splitlines()[1].split()[:7] == ["int8", "top1", "23.48", "24.48", "max_drop", "0.5", "FAIL"]
    assert check("other")[0] == 0
    assert not (project.root / "build").exists()


@pytest.mark.pipeline
def test_check_refuses_unknown_names_and_damaged_metrics(project, check):
    configure(project, {"int8": {"mAP": {"min": 1}}})
    status, output = check()
    assert (status, "no metric 'mAP'" in output, "Traceback" in output) == (1, True, False)
    configure(project, {})
    assert check("int9") == (1, "error: params.yaml has no target 'int9'. Did you mean 'int8'?\n")
    write(project, "metrics/int8.json", "<<<<<<< HEAD")
    status, output = check()
    assert (status, "metrics/int8.json is not a JSON object" in output, "Traceback" in output) == (1, True, False)


@pytest.mark.pipeline
def test_a_collapse_fails_with_no_gate(project, check):
    configure(project, {})
    write(project, "metrics/int8.json", json.dumps(METRICS | {"collapsed": "no detections"}))
    status, output = check()
    assert (status, "FAIL: int8: collapsed: no detections" in output) == (1, True)


@pytest.mark.pipeline
def test_markdown_has_verdicts_notices_and_scores(project, check):
    configure(project, {"int8": {"speedup": {"min": 1}}})
    write(project, "metrics/int8.speed.json", json.dumps(SPEED))
    status, output = check("--md")
    assert status == 1
    assert output.startswith("### edgekiln: 1 of 3 targets failed. 1 of 1 gates failed.\n\n| target | metric |")
    assert "| int8 | speedup | 0.833 | 1 | min 1 | ❌ FAIL |" in output
    assert "| int8 | 23.48 (float 24.48) | 90 | 20 | 2500000 | 12 (float 10) | 0.833 | 1 | ❌ FAIL |" in output
    assert r"ConvInteger 80%, \<b\>\|@" + "\N{WORD JOINER}x" in output
