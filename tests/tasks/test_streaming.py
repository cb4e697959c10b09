import json
import tracemalloc

import numpy as np
import pytest

from stages.lib.step import parallel
from tests.support.scripted import evaluate, write

RANDOM = np.random.default_rng(0)
OUTPUTS = {
    "tensors": RANDOM.random((4, 8, 40, 40)),
    "classification": RANDOM.random((4, 12_000)),
    "image": RANDOM.random((4, 3, 64, 64)),
    "detection": RANDOM.random((4, 150, 85)) * ([64] * 4 + [0.011] + [1] * 2 + [0] * 78),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_memory_does_not_grow_with_the_holdout(project, monkeypatch, kind):
    """A sample's input and each of its outputs have about 50 kB, so keeping any of them would show."""
    monkeypatch.setattr(parallel, "worker_count", lambda: 1)
    task = {"type": kind} | ({"format": "yolov5"} if kind == "detection" else {})
    evaluate(project, {"y": OUTPUTS[kind]}, {"y": OUTPUTS[kind] * 0.99}, task=task)
    path = "build/models/m/plan/holdout.json"
    plan = project.read_json(path)

    def peak(count):
        write(project, path, json.dumps(plan | {"samples": (plan["samples"] * count)[:count]}))
        tracemalloc.start()
        try:
            project.run_stage("evaluate@t")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(96) - peak(16) < 80 * 20_000
