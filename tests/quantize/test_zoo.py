"""The default recipe's score on each real model. No kernel saturates, so these hold with and without VNNI."""

import pytest

from benchmarks.int8_scores import METRICS, least_score
from stages.lib.graph import io
from stages.lib.graph.saturation import can_saturate
from tests.quantize.building import artifact
from tests.support.zoo import add_zoo_model, model_path

pytestmark = pytest.mark.zoo

EVERY_DAY = ("deimv2_atto_opset18_raw", "yolox_nano", "mobilenetv1_025_128")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in EVERY_DAY)) for n in METRICS])
def test_the_default_recipe_holds_its_score(project, name):
    metric = METRICS[name]
    project.write_params({"models": {"m": add_zoo_model(project, name, samples=64)}, "quantize": {"t": {"model": "m"}}})
    project.build()
    metrics = project.metrics("t")
    print(name, metrics)
    score = metrics[metric] * (100 if metric == "cosine" else 1)
    assert score >= least_score(metric, metrics.get(f"float_{metric}", 100))
    assert metrics["size_bytes"] <= (0.4 if name in EVERY_DAY else 0.6) * model_path(name).stat().st_size
    assert not can_saturate(io.load(artifact(project, "t")))
