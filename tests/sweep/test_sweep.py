"""`edgekiln sweep`, with real DVC."""

import json
import re

import pytest

from tests.host.in_process import run_in_process
from tests.host.team import build_example, built_once, command, copy_of, edit, hashes

pytestmark = pytest.mark.pipeline


@pytest.fixture
def built(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")
    return copy_of(built_once(tmp_path_factory, build_example), tmp_path / "project")


def own_files(project):
    found = hashes(project.root)
    return {path: found[path] for path in found if not path.startswith((".dvc/", ".git/", "build/.scratch/"))}


def ran(printed):
    return sorted(re.findall(r"\] ([\w-]+)@\w+ #\d+ built", printed))


def test_it_shares_stages_changes_nothing_and_leaves_the_choice_in_the_cache(built):
    (built.root / "params.yaml").write_text("# Mine.\n" + (built.root / "params.yaml").read_text())
    edit(built.root / "params.yaml", "sqnr_db:", "agreement: {min: 0}\n    sqnr_db:")
    before, sweep = own_files(built), ("sweep", "int8", "preprocess.size=24", "mode=fp16,static", "--prefer", "sqnr_db")
    printed = command(built.root, *sweep)
    # The plan is the project's, and two stages would prepare the same graph at the same time.
    assert ran(printed) == sorted(["prepare", "check-float", *["calibrate", "quantize", "evaluate", "benchmark"] * 2])
    assert "The choice is #1, preprocess.size=24 mode=fp16" in printed and "flatters it a little" in printed
    assert "and so also body" in printed and re.search(r"\| .*#1\*", printed)
    assert own_files(built) == before and not list(built.root.glob("build/.scratch/sweep*/"))

    assert ran(command(built.root, *sweep, "--apply")) == []
    text = (built.root / "params.yaml").read_text()
    assert text.startswith("# Mine.\n") and "preprocess: {size: 24}" in text and "mode: fp16" in text
    assert built.repro() == ["configure", "cut@body", "report"]
    assert command(built.root, "check").endswith("2 of 2 targets passed. 2 of 2 gates passed.\n")


def test_with_no_choice_nothing_is_applied(built, monkeypatch):
    run_in_process(monkeypatch)
    edit(built.root / "params.yaml", "sqnr_db:", "size_bytes: {max: 100}\n    pi.latency_ms: {max: 1}\n    sqnr_db:")
    before = own_files(built)
    printed = command(built.root, "sweep", "int8", "mode=fp16", "preprocess.size=16,2", "--apply", status=1)
    assert "gates on pi.latency_ms are left out" in printed and re.search(r"#2 +fp16 +2 .* not built", printed)
    assert re.search(r"prepare@net #2 \| .*has a window of", printed)
    assert "The nearest is #1" in printed and "Try `edgekiln sweep int8 mode=fp16,static`" in printed
    assert own_files(built) == before


def test_timings_of_another_cpu_are_taken_again(built, monkeypatch):
    run_in_process(monkeypatch)
    monkeypatch.setattr("stages.lib.convert.benchmark.cpu_name", lambda: "another")
    printed = command(built.root, "sweep", "int8", "mode=static,fp16", "--json")
    result = json.loads(printed[printed.index("{\n") : printed.rindex("}") + 1])
    assert [row["metrics"]["cpu"] for row in result["rows"]] == ["another"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["int9", "method=mse"], "Did you mean 'int8'"),
        (["int8", "metod=mse"], "Did you mean 'method'"),
        (["int8", "size=8"], "Did you mean 'preprocess.size'"),
        (["int8", "method"], "expected KEY=A,B"),
        (["int8", "method=[a"], "expected KEY=A,B"),
        (["int8", "method=mse,mnimax"], "with method=mnimax: quantize.int8.method: expected"),
        (["int8", "preprocess={}", "preprocess.size=8"], "set the same thing"),
        (["int8", *(f"{key}=1,2,3,4,5" for key in ("seed", "samples", "loss_budget"))], "125 combinations"),
        (["int8", "method=mse", "--prefer", "top1"], "has no metric 'top1'"),
    ],
)
def test_a_mistake_is_one_message_before_any_work(built, monkeypatch, arguments, message):
    run_in_process(monkeypatch)
    printed = command(built.root, "sweep", *arguments, status=1)
    assert message in printed and not ran(printed)
