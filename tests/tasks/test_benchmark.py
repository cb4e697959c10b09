import itertools
import platform
import shutil
import sys
import time

import numpy as np
import onnx
import pytest

from stages.lib.convert import benchmark as timing
from stages.lib.graph.session import Chain
from stages.targets.quantize import benchmark as stage
from tests.support.models import classifier, parse
from tests.support.needs import need
from tests.support.project import REPOSITORY


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "ENOUGH", ((5, 0),))


def build(project, **targets):
    model = {"onnx": project.add_model("data/m.onnx", classifier()), "images": project.add_images("data/images", 5)}
    project.write_params({"models": {"m": model}, "quantize": {k: {"model": "m"} | v for k, v in targets.items()}})
    project.build(skip=("evaluate",))
    return {name: project.metrics(f"{name}.speed") for name in targets}


def test_calls_take_turns_and_one_slow_round_does_not_count(monkeypatch):
    clock, order = [0.0], []

    def taking(name, seconds):
        def call():
            order.append(name)
            clock[0] += 100 if len(order) == 5 else seconds

        return call

    # A CPU clock that stands still, as a coarse one seems to.
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert timing.interleaved_medians(taking("a", 1), taking("b", 3)) == [1, 3]
    assert "".join(order) == "ab" * 6


def test_waiting_for_a_busy_core_does_not_count(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(time, "thread_time", lambda: next(ticks) / 1000)
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    assert timing.interleaved_medians(lambda: None) == pytest.approx([0.001])


def test_a_faster_artifact_has_four_plain_figures(project, monkeypatch):
    monkeypatch.setattr(stage, "interleaved_medians", lambda *calls: [0.002, 0.005])
    monkeypatch.setattr(stage, "int8_kernels_saturate", lambda: False)
    speed = build(project, t={})["t"]
    assert speed.pop("cpu")
    assert speed == {"latency_ms": 2, "float_latency_ms": 5, "speedup": 2.5}


def test_a_slower_artifact_is_called_out_with_its_operators(project, monkeypatch, capsys):
    monkeypatch.setattr(stage, "interleaved_medians", lambda *calls: [0.004, 0.001])
    heavy = parse(
        """heavy (float[1, 3, 16, 16] image) => (float[1, 5] logits) {
            a = Resize(image, , scales)
            b = Conv(a, w1)
            c = GlobalAveragePool(b)
            logits = Flatten(c)
        }""",
        scales=np.array([1, 1, 4, 4], "f4"),
        w1=(5, 3, 31, 31),
    )
    speed = build(project, t={"from": project.add_model("data/heavy.onnx", heavy)})["t"]
    assert speed["slowest_ops"].startswith("Conv ")
    assert f"t: slower than float on {speed['cpu']} (0.25x). The time went to Conv" in capsys.readouterr().err


def test_head_and_tail_are_timed_with_the_body(project, monkeypatch):
    results = []
    monkeypatch.setattr(stage, "interleaved_medians", lambda *calls: results.extend(c() for c in calls) or [1, 1])
    build(project, t={"cut": {"inputs": ["b"], "outputs": ["d"]}})
    assert Chain.load(project.root / "artifacts/t").head
    assert [output.name for output in onnx.load(project.root / "artifacts/t/model.onnx").graph.output] == ["d"]
    np.testing.assert_allclose(results[0]["logits"], results[1]["logits"], atol=0.1)


def test_saturation_is_called_out_only_for_weights_that_can(project, monkeypatch, capsys):
    monkeypatch.setattr(stage, "int8_kernels_saturate", lambda: True)
    plain = {"keep_float": []}
    speeds = build(project, default={}, full=plain, reduced=plain | {"reduce_range": True}, half={"mode": "fp16"})
    assert [name for name, speed in speeds.items() if speed.get("int8_saturates")] == ["full"]
    assert "set `reduce_range: true`" in capsys.readouterr().err


PLAIN = {"model": "m", "method": "minmax", "keep_float": []}
RECIPES = {
    "full": PLAIN,
    "reduced": PLAIN | {"reduce_range": True},
    "unsigned": PLAIN | {"weights": "uint8"},
    "signed": PLAIN | {"activations": "int8"},
    "operators": PLAIN | {"format": "qoperator"},
    "signed-operators": PLAIN | {"format": "qoperator", "activations": "int8"},
    "dynamic": {"model": "m", "mode": "dynamic"},
}
EMULATED = """
import json, sys
from pathlib import Path
from stages.step import defer_sympy
defer_sympy()
from stages.lib.convert import benchmark as timing
from stages.targets.quantize.benchmark import main
from stages.lib.step.job import Job
from stages.lib.graph.runtime import Session
import numpy as np
timing.ENOUGH = ((1, 0),)
white = {"x": np.ones((1, 64, 4, 4), "f4")}
for name in sys.argv[1:]:
    main(Job.load(Path(f"build/config/benchmark/{name}.json"), Path("emulated")))
    answer = Session(Path(f"artifacts/{name}/model.onnx")).run(white)["y"].mean()
    Path(f"emulated/{name}.json").write_text(json.dumps(float(answer)))
"""


def test_a_cpu_that_does_not_saturate_is_not_called_out(project, monkeypatch):
    monkeypatch.setattr(stage, "int8_kernels_saturate", lambda: False)
    assert "int8_saturates" not in build(project, t=PLAIN)["t"]


@pytest.mark.pipeline
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates an older x86 CPU with this Python")
def test_on_an_avx2_cpu_just_the_recipes_that_saturate_are_called_out(project):
    need(shutil.which("qemu-x86_64"), "qemu-user")
    model = parse(
        "g (float[1, 64, 4, 4] x) => (float[1, 16, 4, 4] y) { y = Conv(x, w) }", w=np.ones((16, 64, 1, 1), "f4")
    )
    (project.root / "data/samples").mkdir()
    for level in range(6):
        np.save(project.root / f"data/samples/{level}.npy", np.full((1, 64, 4, 4), level % 2, "f4"))
    settings = {"onnx": project.add_model("data/m.onnx", model), "images": "data/samples"}
    project.write_params({"models": {"m": settings}, "quantize": RECIPES})
    project.build(skip=("evaluate", "benchmark"))
    haswell = ("qemu-x86_64", "-cpu", "Haswell", sys.executable)
    project.run(*haswell, "-c", EMULATED, *RECIPES, env={"PYTHONPATH": str(REPOSITORY)})

    wrong = [name for name in RECIPES if abs(project.read_json(f"emulated/{name}.json") - 64) > 1]
    speeds = {name: project.read_json(f"emulated/out/metrics/{name}.speed.json") for name in RECIPES}
    assert [name for name in RECIPES if "int8_saturates" in speeds[name]] == wrong == ["full", "signed", "operators"]
