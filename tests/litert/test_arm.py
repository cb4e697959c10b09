"""An ONNX and a LiteRT artifact give x86's answers on an emulated Cortex-A76. This says nothing of speed."""

import os
import re
import subprocess

import pytest

from stages.lib.graph.difference import Difference
from stages.lib.samples.samples import Samples
from stages.lib.scoring.store import SampleStore
from stages.lib.step.job import Job
from tests.coreml.toolchains import python_of
from tests.support.arm import arm_python
from tests.support.converted import build
from tests.support.project import REPOSITORY
from tests.support.zoo import add_zoo_model

pytestmark = [pytest.mark.slow, pytest.mark.zoo]

IMAGES = 8
PREDICT = """
import json, pathlib, platform, sys
from stages.lib.declare.plugins import target_module
from stages.lib.scoring.store import SampleStore
folder, store = pathlib.Path(sys.argv[1]), SampleStore(pathlib.Path(sys.argv[2]))
provenance = json.loads((folder / "provenance.json").read_text())
predictor = target_module(provenance["stage"], "predictor").PREDICTOR(folder, provenance)
for index in store.indices("inputs"):
    store.write(f"{folder.name}-{platform.machine()}", index, predictor.predict(store.read("inputs", index)))
"""


def pinned(toolchain, package):
    return re.search(rf"^{package}==\S+", (REPOSITORY / f"docker/{toolchain}/requirements.txt").read_text(), re.M)[0]


def test_arm_gives_the_answers_of_x86(project, tmp_path):
    arm = arm_python(pinned("onnx", "numpy"), pinned("onnx", "onnxruntime"), pinned("litert", "ai-edge-litert"))
    model = add_zoo_model(project, "efficientnet_lite0_224", samples=8, holdout_samples=IMAGES, labels=None)
    project.write_params(
        {"models": {"m": model}, "quantize": {"onnx": {"model": "m"}}, "litert": {"litert": {"model": "m"}}}
    )
    build(project, "litert", stages=["{}"])
    project.run_stage("quantize@onnx")
    store = SampleStore(tmp_path)
    with project.scratch() as scratch:
        for sample in Samples.of(Job.load(project.root / "build/config/evaluate/onnx.json", scratch), "holdout"):
            store.write("inputs", sample.index, sample.feeds)

    for name in ("onnx", "litert"):
        for python in (arm, python_of(name)):
            command = [python, "-c", PREDICT, project.root / "artifacts" / name, tmp_path]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}, check=True)
        difference = Difference()
        for index in range(IMAGES):
            x86, emulated = (store.read(f"{name}-{machine}", index)["logits"] for machine in ("x86_64", "aarch64"))
            assert emulated.argmax() == x86.argmax()
            difference.add(x86, emulated)
        print(f"{name}: {difference.sqnr_db:.1f} dB, largest difference {difference.max_abs_diff:.3g}")
        assert difference.sqnr_db > 25
