"""What a user is told when the graph, the script or the SDK is at fault."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from stages.lib.declare.errors import UserError
from stages.lib.step.job import Job
from stages.targets.hailo.sdk import session
from tests.hailo import graphs
from tests.hailo.harness import STAGES, build, seen_by_sdk
from tests.support import models

pytestmark = pytest.mark.usefixtures("sdk")


def failure(project, *arguments, **options):
    with pytest.raises(UserError) as caught:
        build(project, *arguments, **options)
    assert not (project.root / "artifacts/t").exists()
    return str(caught.value)


def test_a_parser_failure_gives_a_snippet_that_works_and_is_not_retried(project, sdk, monkeypatch):
    calls, translate = [], sdk.parser.translate
    monkeypatch.setattr(sdk.parser, "translate", lambda *given: calls.append(given) or translate(*given))
    graph = graphs.ending_in("y = Reshape(features, to)", "float[1, 2, 2, 8, 8] y", to=np.int64([1, 2, 2, 8, 8]))
    message = failure(project, graph, cut=None)

    assert "UnsupportedOperationError in op last" in message and len(calls) == 1
    snippet = YAML().load(message[message.index("\nhailo:") :])
    assert snippet == {"hailo": {"t": {"cut": {"outputs": ["conv"]}}}}
    build(project, graph, **snippet["hailo"]["t"])
    assert project.metrics("t")["sqnr_db"] > 30


def test_the_preflight_stops_a_rejected_op_in_the_body_but_not_in_the_tail(project):
    graph = graphs.ending_in("y = Tile(features, times)", "float[1, 8, 8, 8] y", times=np.int64([1, 2, 1, 1]))
    message = failure(project, graph, cut=None)
    assert "Tile (the compiler rejects it): last" in message
    build(project, graph, until="hailo-parse", **YAML().load(re.search(r"`(cut: .*?)` leaves", message)[1]))
    assert seen_by_sdk(project, "parse")["arguments"]["end_node_names"] == ["conv"]


def test_a_fixed_batch_is_refused(project):
    assert "needs a first axis of 1" in failure(project, models.classifier(batch=4))


def test_a_scalar_input_of_the_body_is_refused(project):
    message = failure(project, graphs.with_second_input((1,)), {"inputs": {"gain": [2]}}, cut=None)
    assert "the body reads 'gain', of shape [1]" in message


def test_too_few_images_for_the_level_stop_before_any_work(project):
    assert "level 3 needs at least 256 images, and there are 8" in failure(project, optimization_level=3)
    assert not (project.root / "build/hailo").exists()


def test_a_compile_command_that_the_sdk_refuses_names_the_key(project):
    message = failure(project, compile_commands=["allocator_param(speed=high)"])
    assert "allocator_param(speed=high)" in message and "Check `compile_commands`" in message


@pytest.mark.parametrize("kind", ["optimization", "compression"])
def test_a_lowered_level_is_an_error(project, sdk, monkeypatch, kind):
    optimize = sdk.ClientRunner.optimize

    def lowering(runner, samples):
        # As native code would: past sys.stdout, and into no log file.
        os.write(1, f"[\x1b[33mwarning\x1b[0m] Reducing {kind} level to 0 because there's no available GPU\n".encode())
        optimize(runner, samples)

    monkeypatch.setattr(sdk.ClientRunner, "optimize", lowering)
    message = failure(project, compression_level=1)
    assert f"lowered the {kind} level from 1 to 0: because there's no available GPU" in message

    build(project, until="hailo-optimize", **{"compression_level": 1, f"{kind}_level": 0})
    assert project.read_json("build/hailo/t/optimize/recipe.json")[f"{kind}_level"] == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("norm = normalization([0, 0, 0], [255, 255, 255])", "extra.alls:2: edgekiln writes this command itself"),
        ("model_optimization_flavor (optimization_level=0)", "from `optimization_level`"),
        ("model_optimization_config(\n  calibration, calibset_size=1)", "extra.alls:2: "),
        ("change_output_activation(sigmoid)", "end `cut.outputs` after the activation"),
        ('nms_postprocess("data/nms.json", meta_arch=ssd)', "DVC would not track"),
        ("quantization_param([conv99], precision_mode=a16_w16)", "conv99 doesn't exist"),
    ],
)
def test_a_script_that_does_not_fit(project, line, message):
    (project.root / "data/extra.alls").write_text(f"\n{line}\n")
    assert message in failure(project, script="data/extra.alls")


def test_a_hef_for_another_chip_is_not_kept(project, sdk, monkeypatch):
    monkeypatch.setitem(sdk.outputs.CHIP_CODES, "hailo8l", 1)
    assert "made a HEF for hailo8, and `arch` is hailo8l" in failure(project, arch="hailo8l")


def test_after_a_failed_compile_only_that_stage_is_repeated(project, sdk, monkeypatch):
    def too_large(runner):
        Path(os.environ["VIRTUAL_ENV"], "etc/hailo/dfc/hailo_sdk.core.log").write_text("[error] Mapping Failed")
        raise sdk.exceptions.BackendAllocatorException("Compilation failed")

    with monkeypatch.context() as patch:
        patch.setattr(sdk.ClientRunner, "compile", too_large)
        message = failure(project)
    assert "BackendAllocatorException: Compilation failed" in message and "does not fit this chip" in message
    project.run_stages(*STAGES[4:])
    assert project.metrics("t")["sqnr_db"] > 30


def test_a_session_leaves_the_logs_and_nothing_else(tmp_path, sdk, monkeypatch):
    job = Job("hailo-compile", tmp_path / "scratch", settings={"arch": "hailo8"})
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    before = dict(os.environ)
    with pytest.raises(UserError, match="while compiling"), session(job) as opened, opened.doing("compiling"):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        sdk.runner.log("info", "starting")
        Path(os.environ["VIRTUAL_ENV"], "etc/hailo/dfc/hailo_sdk.core.log").write_text("allocating")
        os.write(2, b"from native code\n")
        raise RuntimeError("crash")

    logs = {str(path.relative_to(job.logs)): path.read_text() for path in job.logs.rglob("*.log")}
    assert logs.keys() == {"console.log", "hailo_sdk.client.log", "dfc/hailo_sdk.core.log", "traceback.log"}
    assert "from native code" in logs["console.log"] and "RuntimeError: crash" in logs["traceback.log"]
    assert os.environ == before and not any((tmp_path / "project").iterdir())
