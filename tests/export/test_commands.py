"""`edgekiln export` and `edgekiln measure` in a project that DVC has built."""

import json
import sys

import pytest

from tests.export.building import manifest, results, run_py
from tests.host.team import LOCAL, copy_of
from tests.review.labelled import edgekiln, new_project

pytestmark = pytest.mark.pipeline

GATES = {"pi5.latency_ms": {"max": 1000, "max_regression": 1000}, "pi5.top1": {"max_drop": 1}}


@pytest.fixture(scope="module")
def built_once(tmp_path_factory):
    project = new_project(tmp_path_factory.mktemp("built") / "project")
    targets = {"a": {"model": "net", "mode": "dynamic"}}
    project.write_params(project.params | {"quantize": targets, "gates": {"a": GATES}, "export": {"a": {}}})
    project.init_dvc()
    project.edgekiln("build", "-j", "1", env=LOCAL)
    project.commit()
    return project


@pytest.fixture
def built(built_once, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")
    return copy_of(built_once, tmp_path / "project")


def test_the_command_and_dvc_get_give_one_folder_whose_timing_can_be_recorded(built, tmp_path, capsys):
    """The device's gates have not been measured, so the verdict fails."""
    assert edgekiln(built, "export", "a", str(tmp_path / "app"), "--force")[0] == 0
    assert "a was forced, and fails its verdict: " in capsys.readouterr().err
    built.dvc("get", built.root, "build/exports/a", "-o", tmp_path / "fetched")
    forced, fetched = manifest(tmp_path / "app"), manifest(tmp_path / "fetched")
    assert (forced["verdict"]["passed"], forced["verdict"]["forced"]) == (False, True)
    assert fetched["verdict"] == forced["verdict"] | {"forced": False} and "pi5.latency_ms" in fetched["notes"][0]
    others = "-x", "manifest.json", "-x", "exported-files.sha256"
    assert built.run("diff", "-r", *others, tmp_path / "app", tmp_path / "fetched").stdout == ""

    assert edgekiln(built, "export", "a", str(tmp_path / "app"), "--with-float")[0] == 1
    assert "pi5.latency_ms" in capsys.readouterr().err and manifest(tmp_path / "app") == forced
    assert built.run("git", "status", "--porcelain").stdout == ""
    assert results(tmp_path / "app", built.root / "data/val/p1.png")[0]["classes"][0]["class"] == 1

    timed = run_py(tmp_path / "app", "--time", "--runs=3").stdout
    # As PowerShell saves what a command prints.
    (tmp_path / "result.json").write_text(timed, encoding="utf-16")
    assert edgekiln(built, "measure", "a", "--device", "pc", "--from", str(tmp_path / "result.json"))[0] == 0
    assert built.read_json("metrics/devices/pc/a.json")["latency_ms"] == json.loads(timed)["latency_ms"]


def test_measurements_are_metrics_until_the_artifact_changes(built, sshd, capsys):
    over_ssh = "--ssh", "board", "--ssh-config", str(sshd.config), "--python", sys.executable, "--no-install"
    status, printed = edgekiln(built, "measure", "a", "--device", "pi5", "--runs", "5", "--holdout", *over_ssh)
    assert status == 0 and "top1 100.0" in printed and "1 of 1 targets passed" in printed
    record, scores = built.read_json("metrics/devices/pi5/a.json"), built.metrics("a")
    for key in ("top1", "float_top1", "samples", "holdout_id", "artifact_id"):
        assert record[key] == scores[key]
    assert record["runtime"].startswith("onnxruntime 1.") and record["peak_memory_bytes"] > 1e7
    diff = built.dvc("metrics", "diff").stdout
    assert "metrics/devices/pi5/a.json" in diff and "failed" not in diff

    built.commit()
    status, printed = edgekiln(built, "check", "--strict", "--against", "HEAD")
    assert status == 0 and "3 of 3 gates passed" in printed
    built.edgekiln("build", "-j", "1", "export-folder@a")
    assert manifest(built.root / "build/exports/a")["verdict"]["passed"]

    built.write_params(built.params | {"quantize": {"a": {"model": "net", "mode": "fp16"}}, "export": {}})
    assert edgekiln(built, "export", "a", "out", "--force")[0] == 1
    assert "out of date" in capsys.readouterr().err and not (built.root / "out").exists()
    assert "figures from pi5 are stale" in built.edgekiln("build", "-j", "1").stdout
    assert 'class="pill fail">stale' in (built.root / "report/index.html").read_text()


def test_this_machine_is_measured_with_no_ssh_and_a_failure_records_nothing(built, capsys):
    assert edgekiln(built, "measure", "a", "--device", "here", "--python", "/bin/false")[0] == 1
    assert "Nothing was recorded" in capsys.readouterr().err
    assert built.run("git", "status", "--porcelain").stdout == ""
    assert edgekiln(built, "measure", "a", "--device", "here", "--no-install", "--threads", "2", "--runs", "3")[0] == 0
    assert built.read_json("metrics/devices/here/a.json")["threads"] == 2
