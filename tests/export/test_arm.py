"""`edgekiln measure` over ssh, on an ARM64 Python under QEMU."""

import pytest

from tests.host.team import LOCAL
from tests.support.arm import arm_python
from tests.support.zoo import add_zoo_model

pytestmark = [pytest.mark.slow, pytest.mark.pipeline, pytest.mark.zoo]


def test_another_processor_passes_the_check_and_keeps_the_score(project, sshd):
    model = add_zoo_model(project, "mobilenetv1_025_128", samples=16, holdout_samples=30)
    project.write_params(
        {"models": {"m": model}, "quantize": {"ort": {"model": "m"}}, "litert": {"lite": {"model": "m"}}}
    )
    project.init_dvc()
    project.edgekiln("build", "-j", "1", env=LOCAL)
    project.edgekiln("export", "lite", "deploy", "--with-float", env=LOCAL)
    locks = (project.root / "deploy/constraints.txt").read_text()
    wanted = ("numpy", "pillow", "opencv-python-headless", "onnxruntime", "ai-edge-litert")
    python = arm_python(*(line for line in locks.split() if line.partition("==")[0] in wanted))

    over_ssh = "--ssh", "board", "--ssh-config", sshd.config, "--python", python, "--no-install"
    print(
        project.edgekiln("measure", "ort", "lite", "--device=arm", "--runs=3", "--holdout", *over_ssh, env=LOCAL).stdout
    )
    for name in ("ort", "lite"):
        record, built = project.read_json(f"metrics/devices/arm/{name}.json"), project.metrics(name)
        print(record, built)
        assert "aarch64" in record["system"] and record["check_passed"]
        assert record["samples"] == 30 and abs(record["top1"] - built["top1"]) <= 10
