"""The default recipe's score on each real model. No kernel saturates, so these hold with and without VNNI."""

import pytest

from benchmarks.int8_scores import GOALS
from stages.lib.graph import io
from stages.lib.graph.saturation import can_saturate
from tests.quantize.building import artifact
from tests.support.zoo import FLOAT_SCORES, add_zoo_model, model_path

pytestmark = pytest.mark.zoo

HEAVIEST = ("realesr_animevideov3_x4_128", "resnet18")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in HEAVIEST)) for name in GOALS])
def test_the_default_recipe_holds_its_score(project, name):
    goal = GOALS[name]
    # The upscaler is slow to calibrate, and the recipe reads no more of its samples than these.
    model = add_zoo_model(project, name, samples=40 if goal.metric == "psnr_db" else None)
    project.write_params({"models": {"m": model}, "quantize": {"t": {"model": "m"}}})
    project.build()
    metrics = project.metrics("t")
    float_score = metrics.get(f"float_{goal.metric}", 0)
    print(name, metrics)
    if name in FLOAT_SCORES:
        assert float_score == pytest.approx(FLOAT_SCORES[name], abs=0.14 if goal.metric == "top1" else 0.3)
    assert metrics[goal.metric] >= max(goal.least(float_score), float_score - 1)
    assert metrics["size_bytes"] <= 0.4 * model_path(name).stat().st_size
    assert not can_saturate(io.load(artifact(project, "t")))
