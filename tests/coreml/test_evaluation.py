"""`evaluate-coreml` runs the package that is on disk."""

import pytest

from stages.lib.declare.errors import UserError
from tests.coreml import building
from tests.coreml.building import build, package_of, run_stage, tiny_project
from tests.coreml.toolchains import call

pytestmark = pytest.mark.pipeline

SPEC, WEIGHTS = "Data/com.apple.CoreML/model.mlmodel", "Data/com.apple.CoreML/weights"


@pytest.fixture
def package(project):
    build(tiny_project(project, {"a": {}}, task={"type": "classification"}))
    return package_of(project, "a")


def test_one_corrupted_weight_is_noticed(project, package, capsys):
    before = project.metrics("a")
    assert (before["runtime"], before["agreement"]) == ("mil-interpreter", 100)
    assert before["sqnr_db"] > 50

    weights = bytearray((package / WEIGHTS / "weight.bin").read_bytes())
    # The file's header and the first tensor's take 64 bytes each. This is 64.0 in fp16.
    weights[128:130] = b"\x00\x54"
    (package / WEIGHTS / "weight.bin").write_bytes(weights)
    run_stage(project, "evaluate-coreml@a")
    assert project.metrics("a")["sqnr_db"] < 20
    assert "weight.bin is not the file that was built" in capsys.readouterr().err
    assert [(doubt["kind"], doubt["voids"]) for doubt in project.metrics("a")["doubts"]] == [("damaged", True)]


@pytest.mark.parametrize("file", [SPEC, f"{WEIGHTS}/weight.bin"])
@pytest.mark.parametrize("length", [0, 300, None])
def test_a_short_or_missing_file_gets_a_message(project, package, file, length):
    content = (package / file).read_bytes()
    (package / file).unlink()
    if length is not None:
        (package / file).write_bytes(content[:length])
    with pytest.raises(UserError, match="mlpackage is damaged"):
        run_stage(project, "evaluate-coreml@a")


def test_an_op_that_the_interpreter_lacks_is_an_error(project, package):
    call("swap_op", package, "relu", "softsign")
    with pytest.raises(UserError, match="the MIL interpreter lacks softsign"):
        run_stage(project, "evaluate-coreml@a")


def test_the_head_and_the_tail_run_around_the_package(project):
    build(tiny_project(project, {"a": {"cut": {"inputs": ["b"], "outputs": ["d"]}, "precision": "fp32"}}))
    assert [each["name"] for each in call("describe", package_of(project, "a"))["output"]] == ["d"]
    assert [row["output"] for row in project.read_json("plots/a/outputs.json")] == ["logits"]
    assert project.metrics("a")["sqnr_db"] > 100


@pytest.mark.parametrize("kind", ["tensor", "image"])
def test_on_macos_core_ml_is_asked_and_the_metrics_say_so(project, monkeypatch, kind):
    build(tiny_project(project, {"a": {"input": kind}}, preprocess={"color": "bgr"}))
    on_linux = project.metrics("a")
    monkeypatch.setattr(building, "call", lambda _, job, **options: call("predict_as_on_macos", job, **options))
    run_stage(project, "evaluate-coreml@a")
    assert project.metrics("a") == on_linux | {"runtime": "coreml"}
