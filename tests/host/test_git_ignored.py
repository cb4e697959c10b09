"""git gets every file that a clone needs, whatever rules the user has, and DVC gets safe settings."""

import pytest

from edgekiln.files import write_files
from tests.host.team import at, command, hashes

pytestmark = [pytest.mark.pipeline, pytest.mark.usefixtures("in_process")]


def ignored(project):
    return set(project.run("git", "ls-files", "--others", "--ignored", "--exclude-standard").stdout.split())


def test_no_rule_of_the_users_keeps_the_pipeline_out_of_git(tmp_path, monkeypatch, local_runtime):
    """The rules come from the user's own excludes, the repository's, and a .gitignore above the project."""
    top, project = at(tmp_path / "top"), at(tmp_path / "top/edge")
    own = ["plots/figure.png", "lib/mine.py", "secret.json"]
    write_files(top.root, {".gitignore": b"lib/\nplots/\n*.lock\n"} | {f"edge/{path}": b"mine" for path in own})
    write_files(tmp_path, {"home/git/ignore": b"*.json\n*.txt\n"})
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    top.run("git", "init", "-q")
    write_files(top.root, {".git/info/exclude": b".edgekiln/\n"})

    def ignored_and_needed():
        return {path for path in ignored(project) if not path.startswith(("build/", ".dvc/tmp", ".dvc/cache"))}

    assert ".gitignore now makes an exception" in command(project.root, "init", ".")
    assert "analytics = false" in (project.root / ".dvc/config").read_text()
    write_files(project.root, dict.fromkeys(["metrics/a.json", "plots/a/classes.json", "dvc.lock"], b""))
    assert ignored_and_needed() == set(own)
    (project.root / "dvc.lock").unlink()
    command(project.root, "eject")
    assert ignored_and_needed() == set(own)

    with (project.root / ".gitignore").open("a") as rules:
        rules.write("declare/\n")
    assert "because of edge/.gitignore" in command(project.root, "doctor", status=1)
    write_files(project.root, {".dvc/config": b"# Ours.\n['remote \"team\"']\n    url = ../remote\n"})
    command(project.root, "upgrade")
    assert ignored_and_needed() == set(own)
    settings = set(project.dvc("config", "--project", "--list").stdout.split())
    assert {"core.analytics=false", "remote.team.verify=true"} <= settings
    assert "# Ours." in (project.root / ".dvc/config").read_text()

    # A rule that the project's .gitignore cannot override is named, and a choice that the user has made stays.
    write_files(project.root, {"stages/.gitignore": b"plan/\n", ".dvc/config": b"[core]\nanalytics = true\n"})
    assert "warning: git ignores stages/plan/__init__.py" in command(project.root, "upgrade")
    before = hashes(project.root, ".dvc") | {"rules": (project.root / ".gitignore").read_text()}
    command(project.root, "upgrade")
    assert hashes(project.root, ".dvc") | {"rules": (project.root / ".gitignore").read_text()} == before
    assert "analytics = true" in (project.root / ".dvc/config").read_text()
