"""edgekiln removes or replaces only what it recorded as its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from edgekiln.dvc_adapter import Repository
from edgekiln.files import write_files
from edgekiln.project import additions
from edgekiln.run.job import IN_BUILD
from tests.host.team import PARAMS, at, clone_of, command, hashes

pytestmark = [pytest.mark.pipeline, pytest.mark.usefixtures("in_process")]

INIT = ("init", "new", "--model", "model.onnx", "--images", "photos")


def test_prune_keeps_every_file_that_is_not_as_dvc_lock_records_it(built):
    shutil.copytree(built.root / "artifacts/int8", built.root / "artifacts/release-1.0")
    own = [
        *("artifacts/release-1.0/NOTES.txt", "artifacts/int8/NOTES.txt", "plots/int8/my_figure.svg"),
        *("build/models/best.pt", "build/logs/train.log", "build/logs/run@2/out.log", "build/results/mine/a.json"),
        "metrics/int8.speed.json",
    ]
    write_files(built.root, dict.fromkeys(own, b"mine"))
    release = hashes(built.root, "artifacts/release-1.0")
    built.write_params(PARAMS | {"quantize": {}, "gates": {}})
    said = command(built.root, "prune")

    assert [path for path in own if (built.root / path).read_bytes() != b"mine"] == []
    assert hashes(built.root, "artifacts/release-1.0") == release
    assert "Kept artifacts/int8/NOTES.txt" in said
    assert list(hashes(built.root, "artifacts/int8")) == ["artifacts/int8/NOTES.txt"]
    assert not (built.root / "metrics/int8.json").exists() and not (built.root / "build/results/int8").exists()


def test_prune_recognises_an_unchanged_folder_without_the_cache(built):
    shutil.rmtree(built.root / ".dvc/cache")
    built.write_params(PARAMS | {"cut": {}})
    command(built.root, "prune")
    assert not (built.root / "artifacts/body").exists()


@pytest.mark.parametrize("path", ["build/config/app.toml", "report/index.html", "metrics/model-int8.json"])
def test_init_refuses_a_folder_where_a_build_would_replace_something(sources, path):
    write_files(sources.root / "new", {path: b"mine"})
    assert "which a build would replace" in command(sources.root, *INIT, status=1)
    assert list(hashes(sources.root / "new")) == [path]


def test_a_new_target_never_replaces_files_that_are_at_its_paths(built):
    own = ["artifacts/release/NOTES.txt", "metrics/release.json"]
    write_files(built.root, dict.fromkeys(own, b"mine"))
    built.write_params(PARAMS | {"cut": PARAMS["cut"] | {"release": {"model": "net"}}})
    said = built.dvc("repro", "cut@release", check=False).stdout
    assert "would replace artifacts/release, metrics/release.json" in said
    assert [(built.root / path).read_bytes() for path in own] == [b"mine", b"mine"]


def test_files_saved_in_output_folders_are_set_aside_and_named(built):
    """In a copy that has only what git and DVC share. One file has the content of an output."""
    shutil.rmtree(built.root / "build/.scratch")
    model = (built.root / "artifacts/int8/model.onnx").read_bytes()
    own = {
        "artifacts/int8/backup.onnx": model,
        "artifacts/body/notes/[1] é.pyc": b"hidden from DVC",
        "build/results/int8/notes.txt": b"mine",
        "build/models/net/graph/drawing.svg": b"mine",
    }
    elsewhere = dict.fromkeys(["artifacts/release-1.0/NOTES.txt", "build/models/best.pt", "report/a.pdf"], b"mine")
    before = hashes(built.root, "artifacts/int8", "artifacts/body")
    write_files(built.root, own | elsewhere)
    said = built.dvc("repro", "cut@body").stdout
    assert re.findall(r"Running stage '(.+)'", said) == ["guard"]
    for path, content in own.items():
        assert f"Moved {path} to set-aside/{path}" in said
        assert (built.root / "set-aside" / path).read_bytes() == content
    assert hashes(built.root, "artifacts/int8", "artifacts/body") == before
    assert all((built.root / path).exists() for path in elsewhere)
    assert built.run("git", "status", "--porcelain").stdout == ""

    assert "report built" in command(built.root, "build", "report")
    assert (built.root / "report/a.pdf").read_bytes() == b"mine"

    # Other ways to replace an output, and a name that has been set aside before.
    for number, arguments in enumerate([("build", "body"), ("run", "cut", "body")], start=2):
        write_files(built.root, {"artifacts/body/notes/[1] é.pyc": b"%d" % number})
        command(built.root, *arguments)
        assert (built.root / f"set-aside/{number}/artifacts/body/notes/[1] é.pyc").read_bytes() == b"%d" % number


def test_dvc_works_with_the_guards_links_when_outputs_are_missing(built, tmp_path):
    assert "deleted" in clone_of(built, tmp_path / "clone").dvc("status").stdout
    for folder in ("artifacts", "report", "build/results"):
        shutil.rmtree(built.root / folder)
    assert built.repro() == ["folders"]
    assert built.run("git", "status", "--porcelain").stdout == ""


def test_an_experiment_commits_no_output_through_the_guards_links(built):
    built.dvc("exp", "run", "--set-param", "gates.int8.sqnr_db.min=11", "--name", "trial")
    [name] = built.run("git", "for-each-ref", "--format=%(refname)", "refs/exps/*/*/trial").stdout.split()
    assert built.run("git", "diff", "--name-only", "HEAD", name).stdout.split() == ["dvc.lock", "params.yaml"]


def test_a_stage_never_clears_the_users_logs(local):
    local.stage("")
    job = json.loads((local.root / "build/config/make/a.json").read_text())
    local.write("build/config/report.json", json.dumps(job | {"settings": {"targets": {}}}))
    local.write("build/logs/report/mine.log", "mine")
    local.run("run", "report", **{IN_BUILD: "1"})
    assert (local.root / "build/logs/report/mine.log").exists()


def test_an_interrupt_during_init_leaves_the_images_whole_with_a_symlink_cache(sources, tmp_path, monkeypatch):
    def interrupted_once_dvc_is_done(repository, paths):
        add(repository, paths)
        raise KeyboardInterrupt

    write_files(tmp_path / "global", {"config": b"[cache]\ntype = symlink\n"})
    monkeypatch.setenv("DVC_GLOBAL_CONFIG_DIR", str(tmp_path / "global"))
    add = Repository.add
    monkeypatch.setattr(Repository, "add", interrupted_once_dvc_is_done)
    sources.add_images("new/data/photos", 5)
    before = hashes(sources.root / "new")
    command(sources.root, *INIT[:-1], "new/data/photos", status=130)
    assert hashes(sources.root / "new") == before
    assert [path.name for path in (sources.root / "new").iterdir()] == ["data"]


def test_a_subfolder_that_cannot_be_read_stops_init(sources, monkeypatch):
    """Root may read anything, so the refusal is simulated."""

    def refusing(listing):
        def listed(path="."):
            if str(path).endswith("private"):
                raise PermissionError(13, "Permission denied", str(path))
            return listing(path)

        return listed

    sources.add_images("photos/private", 2, seed=1)
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir"):
            patch.setattr(os, name, refusing(getattr(os, name)))
        assert "photos/private cannot be read: Permission denied" in command(sources.root, *INIT, status=1)
    assert not (sources.root / "new").exists()


KILLED_MIDWAY = """
import os, shutil, sys
from edgekiln.cli import main
copy = shutil.copyfile
shutil.copyfile = lambda source, target: os.kill(os.getpid(), 9) if "0010" in str(source) else copy(source, target)
main(sys.argv[1:])
"""


def test_a_killed_init_leaves_no_project_and_can_be_run_again(sources):
    killed = subprocess.run([sys.executable, "-c", KILLED_MIDWAY, *INIT], cwd=sources.root, capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    project = at(sources.root / "new")
    assert not (project.root / "data/images").exists()
    assert "is not in an edgekiln project" in command(project.root, "build", status=1)
    write_files(project.root, {"data/notes.txt": b"mine"})

    assert "earlier run was killed" in command(sources.root, *INIT)
    assert len(hashes(project.root, "data/images")) == 20
    assert (project.root / "data/notes.txt").read_bytes() == b"mine"
    assert project.run("git", "status", "--porcelain").stdout == ""


def test_undoing_keeps_a_copy_whose_source_is_gone_and_a_file_that_was_edited(tmp_path):
    write_files(tmp_path, {"kept": b"1", "gone": b"2"})
    project, copied = tmp_path / "project", {f"data/{name}": tmp_path / name for name in ("kept", "gone")}
    planned = additions.Additions.of(project, {"params.yaml": b"generated"}, copied, [])
    with pytest.raises(KeyboardInterrupt), planned.undone_on_failure(project, []):
        write_files(project, {"params.yaml": b"edited", "data/kept": b"1", "data/gone": b"2"})
        Path(tmp_path, "gone").unlink()
        raise KeyboardInterrupt
    assert sorted(hashes(project)) == ["data/gone", "params.yaml"]
