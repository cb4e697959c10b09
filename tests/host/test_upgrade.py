import shutil

import pytest

from edgekiln.project import pipeline
from edgekiln.project.merge import merge_pipeline
from tests.host.standin import REPOSITORY
from tests.host.team import command, edit, hashes

LINES = b"".join(b"%d\n" % number for number in range(9))
MINE, NEW, CLASH = LINES.replace(b"1", b"mine"), LINES.replace(b"7", b"new"), LINES.replace(b"1", b"new")


@pytest.mark.parametrize(
    "path, original, mine, new, prefer, merged",
    [
        ("stages/a.py", LINES, LINES, NEW, None, NEW),
        ("stages/a.py", LINES, LINES.replace(b"\n", b"\r\n"), NEW, None, NEW),
        ("stages/a.py", LINES, MINE, LINES, None, MINE),
        ("stages/a.py", LINES, MINE, NEW, None, MINE.replace(b"7", b"new")),
        ("stages/a.py", LINES, MINE, CLASH, "mine", MINE),
        ("stages/a.py", LINES, MINE, CLASH, "new", CLASH),
        ("stages/a.py", LINES, LINES, None, None, None),
        ("stages/a.py", LINES, MINE, None, None, MINE),
        ("stages/a.py", None, MINE, None, None, MINE),
        ("stages/a.py", None, None, NEW, None, NEW),
        ("docker/onnx/requirements.txt", LINES, MINE, NEW, None, MINE),
        ("docker/hailo8/requirements-3.11.txt", LINES, MINE, NEW, None, MINE),
    ],
    ids=lambda value: "text" if isinstance(value, bytes) else value,
)
def test_what_becomes_of_a_file(path, original, mine, new, prefer, merged):
    merge = merge_pipeline(*({} if side is None else {path: side} for side in (original, mine, new)), prefer)
    assert (merge.files.get(path), merge.conflicts) == (merged, {})


def test_an_older_edgekiln_does_not_take_the_pipeline_back(project, monkeypatch):
    project.link("stages", REPOSITORY / "stages")
    project.link("dvc.yaml", REPOSITORY / "dvc.yaml")
    with monkeypatch.context() as newer:
        newer.setattr(pipeline, "version", lambda name: "99.0")
        pipeline.write_files(project.root, pipeline.records({}, project.root))
    assert "comes from edgekiln 99.0" in command(project.root, "upgrade", status=1)


@pytest.fixture
def release(built, tmp_path, monkeypatch):
    """The pipeline of the installed edgekiln, which starts out as the project's."""
    carried = pipeline.read_pipeline(built.root)
    pipeline.write_files(built.root, pipeline.records(carried, built.root))
    pipeline.write_files(tmp_path / "release", carried)
    monkeypatch.setattr(pipeline, "pipeline_root", lambda: tmp_path / "release")
    return tmp_path / "release"


@pytest.mark.pipeline
def test_edits_are_kept_and_the_reruns_foretold(built, release):
    edit(built.root / "stages/targets/cut/build.py", "def main(", "# Mine.\ndef main(")
    edit(release / "stages/targets/cut/build.py", "    run(main)", "    run(main)  # New.")
    (release / "stages/calibrate/added.py").write_text("")
    shutil.rmtree(release / "stages/tools/verify")
    before = hashes(built.root)
    foretold = command(built.root, "upgrade", "--dry-run")
    assert hashes(built.root) == before

    said = command(built.root, "upgrade")
    assert foretold.startswith(said)
    merged = (built.root / "stages/targets/cut/build.py").read_text()
    assert "# Mine." in merged and "# New." in merged
    assert not (built.root / "stages/tools/verify").exists()
    assert set(said.splitlines()[-1].split()) == set(built.repro()) == {"calibrate@net", "cut@body"}
    assert "up to date" in command(built.root, "upgrade")


@pytest.mark.pipeline
def test_a_conflict_is_shown_and_changes_nothing_until_asked(built, release):
    for root, comment in ((built.root, "Mine"), (release, "New")):
        edit(root / "stages/targets/cut/build.py", "    run(main)", f"    run(main)  # {comment}.")
    (release / "stages/calibrate/added.py").write_text("")
    before = hashes(built.root)
    said = command(built.root, "upgrade", status=1)
    assert "Conflict in stages/targets/cut/build.py:\n<<<<<<< yours\n    run(main)  # Mine.\n" in said
    assert hashes(built.root) == before

    assert "settle the markers" in command(built.root, "upgrade", "--conflicts", "mark", status=1)
    assert ">>>>>>> new" in (built.root / "stages/targets/cut/build.py").read_text()
    assert (built.root / "stages/calibrate/added.py").exists()
