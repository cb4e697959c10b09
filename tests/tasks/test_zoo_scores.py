"""Real models, against scores that were measured without edgekiln."""

import pytest

from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import Comparison
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from tests.support.zoo import FLOAT_SCORES, add_zoo_model

pytestmark = pytest.mark.zoo

# Unsigned weights cannot saturate, so the scores are the same with and without VNNI.
WHOLE_GRAPH = {"model": "m", "method": "minmax", "keep_float": [], "weights": "uint8"}


@pytest.mark.slow
@pytest.mark.parametrize("name", FLOAT_SCORES)
def test_the_float_score(project, monkeypatch, name):
    project.write_params(
        {"models": {"m": add_zoo_model(project, name, images=None)}, "quantize": {"t": {"model": "m", "mode": "fp16"}}}
    )
    project.run_stages("plan@m", "prepare@m")
    monkeypatch.chdir(project.root)
    job = Job.load(project.root / "build/config/evaluate/t.json", project.root)
    samples, session = Samples.of(job, "holdout"), Session(job.graph_folder / "model.onnx")
    comparison = Comparison(job.task, samples, labelled=True)
    for sample, outputs in ordered_map(lambda sample: (sample, session.run(sample.feeds)), samples):
        comparison.add(sample, outputs, outputs)
    metrics = comparison.metrics()
    print(name, metrics)
    assert metrics[f"float_{job.task.metrics[0].name}"] == pytest.approx(FLOAT_SCORES[name], abs=0.5)
    assert (metrics["agreement"], metrics["max_abs_diff"], comparison.scorer.misfits()) == (100, 0, [])


def test_a_gate_fails_whole_graph_int8_and_passes_the_cut_one(project):
    targets = {"whole": WHOLE_GRAPH, "body": WHOLE_GRAPH | {"cut": {"outputs": "auto"}}}
    gates = {name: {"map": {"max_drop": 2.5}} for name in targets}
    model = add_zoo_model(project, "yolov5n_320", samples=32, holdout_samples=150)
    project.write_params({"models": {"m": model}, "quantize": targets, "gates": gates})
    project.build()
    whole, body = project.metrics("whole"), project.metrics("body")
    print(whole, body)
    assert whole["float_map"] == body["float_map"] > 20
    assert (project.root / "artifacts/body/tail.onnx").exists()
    assert whole["map"] < 0.49 * body["float_map"] < 0.9 * body["float_map"] < body["map"]
    assert ("collapsed" in whole, "collapsed" in body) == (True, False)

    assert project.verdict("body").passed and project.verdict("whole").failed_gates
