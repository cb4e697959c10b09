import shutil

import pytest

from edgekiln import bundled
from edgekiln.files import write_files
from edgekiln.packed import ORIGINALS
from edgekiln.project import dvc_yaml, pipeline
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
        ("stages/a.py", LINES, MINE, None, "new", None),
        ("docker/a/Dockerfile", LINES, MINE, None, None, MINE),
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


CODE = b"from stages.core.files import read\n\n\n" + b"".join(b"VALUE_%d = %d\n" % (n, n) for n in range(30))
FILES = b"def read(path):\n    return open(path).read()\n"
BEFORE = {"stages/core/a.py": CODE, "stages/core/files.py": FILES}
MOVED = CODE.replace(b"stages.core", b"stages.lib.core").replace(b"VALUE_20 =", b"RENAMED =")
AFTER = {"stages/lib/core/b.py": MOVED, "stages/lib/core/files.py": FILES}


def test_an_edit_follows_a_file_that_was_moved_and_changed():
    edited = CODE.replace(b"= 5\n", b"= 500\n").replace(b"read\n", b"read\nimport stages.core.files\n")
    merge = merge_pipeline(BEFORE, BEFORE | {"stages/core/a.py": edited}, AFTER)
    expected = MOVED.replace(b"= 5\n", b"= 500\n").replace(b"read\n", b"read\nimport stages.lib.core.files\n")
    assert (merge.files, merge.conflicts) == (AFTER | {"stages/lib/core/b.py": expected}, {})
    assert merge.notes == {"stages/core/a.py": "moved to stages/lib/core/b.py; merged with your edits"}

    # After an interrupt, the file is at both paths, or only at the new one.
    for left in ({"stages/core/a.py": edited}, {}):
        again = merge_pipeline(BEFORE, merge.files | left, AFTER)
        assert (again.files, again.conflicts) == (merge.files, {})


def test_a_conflict_in_a_moved_file_is_shown_at_its_new_path():
    merge = merge_pipeline(BEFORE, BEFORE | {"stages/core/a.py": CODE.replace(b"= 20", b"= 0")}, AFTER)
    assert "VALUE_20 = 0\n=======\nRENAMED = 20" in merge.conflicts["stages/lib/core/b.py"]
    assert set(merge.files) == set(AFTER)


def test_the_users_own_file_moves_with_its_folder_and_its_imports_follow():
    own = {"stages/core/mine.py": b"from stages.core import files\n", "stages/own.py": b"import stages.core.mine\n"}
    merge = merge_pipeline(BEFORE, BEFORE | own, AFTER)
    assert merge.conflicts == {}
    assert merge.files == AFTER | {
        "stages/lib/core/mine.py": b"from stages.lib.core import files\n",
        "stages/own.py": b"import stages.lib.core.mine\n",
    }


def migrated(source, old, new):
    """What becomes of the user's own file, and its conflict. The modules are given by their names under stages/."""
    before, after = ({f"stages/{name}.py": text.encode() for name, text in side.items()} for side in (old, new))
    merge = merge_pipeline(before, before | {"stages/own.py": source.encode()}, after)
    return merge.files["stages/own.py"].decode(), merge.conflicts.get("stages/own.py")


LOAD_JSON = "def load(path):\n    import json\n    with open(path) as file:\n        return json.load(file)\n"
LOAD_IMAGE = "def load(name, size=None, *, colour='rgb'):\n    return Image.open(name).convert(colour).resize(size)\n"
PADDING = CODE.decode().partition("\n")[2]


def test_each_name_follows_its_own_definition_when_a_module_is_split():
    old = {"a": "ONE = 1\nTWO = 2\nTHREE = 3\n", "other": "TWO = 'unrelated'\n"}
    new = {"a": "ONE = 1\n", "b": "TWO = 2\n", "lib/c": "THREE = 3\n", "other": old["other"]}
    source = "def f():\n    from stages.a import (\n        ONE,\n        TWO as two,\n        THREE,\n    )  # Mine.\n"
    lines = ["from stages.a import ONE", "from stages.b import TWO as two", "from stages.lib.c import THREE  # Mine."]
    assert migrated(source, old, new) == ("def f():\n" + "".join(f"    {line}\n" for line in lines), None)


def test_two_definitions_of_one_name_are_told_apart_by_their_text():
    old, new = {"a": LOAD_JSON, "b": LOAD_IMAGE}, {"c": PADDING + LOAD_IMAGE, "d": PADDING + LOAD_JSON}
    assert migrated("from stages.a import load\n", old, new) == ("from stages.d import load\n", None)
    del new["d"]
    assert "stages.a.load (load is now defined in stages.c)" in migrated("from stages.a import load\n", old, new)[1]


@pytest.mark.parametrize(
    ("source", "new", "said"),
    [
        ("from stages.a import load\n", {}, "stages.a.load (it is gone)"),
        ("from stages.a import load\n", {"b": LOAD_JSON, "c": LOAD_JSON}, "now defined in stages.b and stages.c"),
        ("from stages import a\na.load('x')\n", {"b": LOAD_JSON}, "stages.a.load (load is now defined in stages.b)"),
    ],
)
def test_an_import_that_cannot_be_followed_is_left_alone_and_is_a_conflict(source, new, said):
    after, conflict = migrated(source, {"a": LOAD_JSON}, {"a": "# load has left.\n", **new})
    assert after == source and said in conflict


@pytest.mark.parametrize(("function", "added"), [("main", ""), ("build", "\n\nmain = build\n")])
def test_a_step_no_longer_starts_itself(function, added):
    body = f"\n\ndef {function}(job): ...\n"
    source = f'from stages.job import Job, run\n{body}\n\nif __name__ == "__main__":\n    run({function})\n'
    old, new = {"job": "class Job: ...\ndef run(main): ...\n"}, {"job": "class Job: ...\n"}
    assert migrated(source, old, new) == (f"from stages.job import Job\n{body}{added}", None)


@pytest.mark.parametrize("prefer", [None, "mark", "mine"])
def test_an_edit_to_a_file_that_is_gone_is_never_left_at_its_dead_path(prefer):
    merge = merge_pipeline({"stages/a.py": LINES}, {"stages/a.py": MINE}, {"stages/b.py": FILES}, prefer)
    assert merge.files == {"stages/b.py": FILES}
    assert b"-1\n+mine\n" in merge.patches[".edgekiln/unmerged/stages/a.py.patch"]
    assert bool(merge.conflicts) == (prefer != "mine")


def test_the_users_stages_and_vars_survive_a_rewritten_dvc_yaml():
    original = b"stages:\n  report:\n    cmd: edgekiln run report\n    outs: [old]\n"
    mine = b"vars: [own.yaml]\n" + original + b"  pack:\n    cmd: make app  # Mine.\n"
    new = b"vars:\n  - cut: {}\n" + original.replace(b"old", b"new")
    merge = merge_pipeline(*({"dvc.yaml": side} for side in (original, mine, new)))
    assert merge.conflicts == {} and b"# Mine." in merge.files["dvc.yaml"]
    assert dvc_yaml.parse(merge.files["dvc.yaml"]) == {
        "vars": [{"cut": {}}, "own.yaml"],
        "stages": {"report": {"cmd": "edgekiln run report", "outs": ["new"]}, "pack": {"cmd": "make app"}},
    }
    assert merge_pipeline(*({"dvc.yaml": side} for side in (original, mine.replace(b"old", b"mine"), new))).conflicts


def test_comments_stay_with_their_stages_and_a_resumed_upgrade_repeats_nothing():
    original = b"# Shipped.\nvars:\n  - cut: {}\nstages:\n  report:\n    cmd: edgekiln run report\n    outs: [old]\n"
    new = original.replace(b"old", b"new").replace(b"stages:", b"  - export: {}\nstages:")
    mine = original.replace(b"stages:\n", b"  - own.yaml\nstages:\n  # First.\n  lint: {cmd: lint}\n  # Slow.\n")
    mine = mine.replace(b"[old]", b"[old]  # Large.") + b"\n  # Packs\n  # the app.\n  pack:\n    cmd: make '#1'\n"
    merged = merge_pipeline(*({"dvc.yaml": side} for side in (original, mine, new))).files["dvc.yaml"]
    for headed in (b"# First.\n  lint:", b"# Slow.\n  # Large.\n  report:", b"# Packs\n  # the app.\n  pack:"):
        assert headed in merged
    assert merged.count(b"#") == mine.count(b"#")
    assert dvc_yaml.parse(merged)["vars"] == [{"cut": {}}, {"export": {}}, "own.yaml"]

    again = merge_pipeline(*({"dvc.yaml": side} for side in (original, merged, new)))
    assert again.conflicts == {} and dvc_yaml.parse(again.files["dvc.yaml"]) == dvc_yaml.parse(merged)
    assert again.files["dvc.yaml"].count(b"#") == mine.count(b"#")


def test_an_older_edgekiln_does_not_take_the_pipeline_back(project, monkeypatch):
    project.link("stages", REPOSITORY / "stages")
    project.link("dvc.yaml", REPOSITORY / "dvc.yaml")
    with monkeypatch.context() as newer:
        newer.setattr(pipeline, "version", lambda name: "99.0")
        write_files(project.root, {ORIGINALS: pipeline.archive({})})
    assert "comes from edgekiln 99.0" in command(project.root, "upgrade", status=1)


@pytest.fixture
def release(built, tmp_path, monkeypatch):
    """The pipeline of the installed edgekiln, which starts out as the project's."""
    carried = pipeline.read_pipeline(built.root)
    write_files(built.root, {ORIGINALS: pipeline.archive(carried)})
    write_files(tmp_path / "release", carried)
    monkeypatch.setattr(bundled, "pipeline_root", lambda: tmp_path / "release")
    return tmp_path / "release"


@pytest.mark.pipeline
def test_edits_are_kept_and_the_reruns_foretold(built, release):
    edit(built.root / "stages/targets/cut/build.py", "from stages", "# Mine.\nfrom stages")
    edit(release / "stages/targets/cut/build.py", "-> None:", "-> None:  # New.")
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
    assert set(said.splitlines()[-1].split()) == set(built.repro()) == {"configure", "cut@body"}
    assert "up to date" in command(built.root, "upgrade")


@pytest.mark.pipeline
@pytest.mark.usefixtures("in_process")
def test_a_conflict_is_shown_and_changes_nothing_until_asked(built, release):
    for root, comment in ((built.root, "Mine"), (release, "New")):
        edit(root / "stages/targets/cut/build.py", "-> None:", f"-> None:  # {comment}.")
    (release / "stages/calibrate/added.py").write_text("")
    before = hashes(built.root)
    said = command(built.root, "upgrade", status=1)
    assert "Conflict in stages/targets/cut/build.py:\n<<<<<<< yours\ndef main(job: Job) -> None:  # Mine.\n" in said
    assert hashes(built.root) == before

    assert "settle the markers" in command(built.root, "upgrade", "--conflicts", "mark", status=1)
    assert ">>>>>>> new" in (built.root / "stages/targets/cut/build.py").read_text()
    assert (built.root / "stages/calibrate/added.py").exists()


@pytest.mark.pipeline
@pytest.mark.usefixtures("in_process")
def test_a_packed_project_is_upgraded_and_stays_packed(built, release):
    assert "upgrade --pack" in command(built.root, "upgrade")
    command(built.root, "upgrade", "--pack")
    with (built.root / "dvc.yaml").open("a") as file:
        file.write("  own:\n    cmd: make app\n    frozen: true\n")
    edit(release / "stages/targets/cut/build.py", "-> None:", "-> None:  # New.")
    said = command(built.root, "upgrade")
    assert said.splitlines()[-1].split() == ["configure", "cut@body"]
    assert not (built.root / "stages").exists()
    assert "make app" in (built.root / "dvc.yaml").read_text()
    assert b"# New." in pipeline.read_pipeline(built.root)["stages/targets/cut/build.py"]


@pytest.mark.pipeline
@pytest.mark.parametrize("path", ["stages/targets/cut/build.py", "stages/own.py"])
@pytest.mark.usefixtures("in_process")
def test_edited_code_is_not_packed(built, release, path):
    with (built.root / path).open("a") as file:
        file.write("# Mine.\n")
    assert "--pack" not in command(built.root, "upgrade")
    assert f"you have edited {path}" in command(built.root, "upgrade", "--pack", status=1)
    assert (built.root / path).read_text().endswith("# Mine.\n")
