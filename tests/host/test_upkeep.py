"""`doctor` and `prune`."""

import shutil
from types import SimpleNamespace

import pytest

from edgekiln.run.scratch import stage_scratch
from tests.host.team import PARAMS, command, edit, hashes

pytestmark = [pytest.mark.pipeline, pytest.mark.usefixtures("in_process")]


def findings(said):
    return {line.split()[1]: line for line in said.splitlines() if not line.startswith(" ")}


def test_doctor_finds_a_sound_project_sound(built, tmp_path):
    assert "dvc remote add" in findings(command(built.root, "doctor"))["remote"]
    with (built.root / ".dvc/config").open("a") as config:
        config.write(f"    remote = team\n['remote \"team\"']\n    url = {tmp_path / 'remote'}\n")
    found = findings(command(built.root, "doctor"))
    assert {found[topic].split()[0] for topic in ("programs", "runtime", "config", "toolchain", "files", "remote")} == {
        "ok"
    }


def test_doctor_names_every_problem_and_its_remedy(built, tmp_path, monkeypatch):
    edit(built.root / "params.yaml", "quantize:", "quantise:")
    with (built.root / ".dvc/config").open("a") as config:
        config.write(f"    remote = team\n['remote \"team\"']\n    url = {tmp_path / 'unmounted/remote'}\n")
    shutil.rmtree(built.root / "data")
    (built.root / ".dvc/tmp/rwlock").write_text("")
    monkeypatch.setenv("EDGEKILN_RUNTIME", "podman")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**6))
    said = command(built.root, "doctor", status=1)
    found = findings(said)
    assert {found[topic].split()[0] for topic in ("programs", "runtime", "disk", "config", "remote")} == {"problem"}
    for remedy in (
        "Install it",
        "EDGEKILN_RUNTIME=local",
        "dvc gc",
        "Did you mean 'quantize'",
        "dvc pull",
        "dvc remote list",
    ):
        assert remedy in said
    assert "Delete .dvc/tmp/rwlock" in found["dvc"]


def test_prune_leaves_the_scratch_of_a_running_export(built):
    with stage_scratch(built.root, "export-folder@int8", {}) as scratch:
        assert command(built.root, "prune") == "Nothing to prune.\n"
        assert (scratch / "out").is_dir()


def test_prune_clears_a_removed_target_and_nothing_else(built):
    assert command(built.root, "prune") == "Nothing to prune.\n"
    (built.root / "metrics/training.json").write_text("{}")
    (built.root / "artifacts/notes").mkdir()
    (built.root / "build/.scratch/cut@body/killed").mkdir(parents=True)
    before = hashes(built.root, "artifacts", "metrics", "plots", "build/results", "build/models")

    built.write_params(PARAMS | {"quantize": {"int8": {"modle": "net"}}})
    assert "modle" in command(built.root, "prune", status=1)
    built.write_params(PARAMS | {"quantize": {}, "gates": {}})
    assert "Would remove quantize@int8 from dvc.lock" in command(built.root, "prune", "--dry-run")
    assert hashes(built.root, "artifacts", "metrics", "plots", "build/results", "build/models") == before

    command(built.root, "prune")
    after = hashes(built.root, "artifacts", "metrics", "plots", "build/results", "build/models")
    assert after == {path: digest for path, digest in before.items() if "int8" not in path or "/plan/" in path}
    assert (built.root / "artifacts/notes").is_dir()
    assert not (built.root / "build/.scratch/cut@body").exists()
    assert "@int8" not in (built.root / "dvc.lock").read_text()

    (built.root / "metrics/training.json").unlink()
    built.write_params(PARAMS)
    assert built.repro() == []
    assert (built.root / "artifacts/int8/model.onnx").exists()
