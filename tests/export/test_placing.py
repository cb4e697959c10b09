"""An export never costs the user a file."""

import hashlib

import pytest

from edgekiln.errors import UserError
from edgekiln.export import RECORD, check_destination, place
from tests.host.conftest import small_disk  # noqa: F401 (a fixture)


def made(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def an_export(folder, files):
    lines = (f"{hashlib.sha256(text.encode()).hexdigest()}  {name}\n" for name, text in files.items())
    return made(folder, files | {RECORD: "".join(lines)})


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_text() for p in folder.rglob("*") if p.is_file()}


OLD, NEW = {"run.py": "old", "old/tail.onnx": "tail"}, {"run.py": "new", "known/input.png": "drawn"}


def test_a_new_export_replaces_the_old_one_and_nothing_else(tmp_path):
    app = made(tmp_path / "app", {"main.py": "mine", "known/notes.txt": "mine"})
    place(an_export(tmp_path / "old", OLD), app)
    place(an_export(tmp_path / "new", NEW), app)
    assert contents(app) == contents(tmp_path / "new") | {"main.py": "mine", "known/notes.txt": "mine"}
    assert sorted(path.name for path in app.iterdir()) == [RECORD, "known", "main.py", "run.py"]


@pytest.mark.parametrize(
    "mine",
    [
        {"run.py": "edited"},
        {"old/tail.onnx": "edited"},
        {"known/input.png": "drawn"},
        {"known": "a file"},
        {"known/input.png/inside": "a folder"},
        {RECORD: "my own list"},
        {RECORD: ""},
        {RECORD: f"{hashlib.sha256(b'mine').hexdigest()}  ../outside\n", "../outside": "mine"},
    ],
)
def test_a_file_of_the_users_stops_it_before_anything_changes(tmp_path, mine):
    place(an_export(tmp_path / "old", OLD), tmp_path / "app")
    new = an_export(tmp_path / "new", NEW)
    made(tmp_path / "app", mine)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="name another folder"):
        place(new, tmp_path / "app")
    assert contents(tmp_path) == before


def test_it_does_not_write_through_a_link(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/known").symlink_to(made(tmp_path / "elsewhere", {"a": "mine"}))
    with pytest.raises(UserError, match="app/known"):
        place(an_export(tmp_path / "new", NEW), tmp_path / "app")


@pytest.mark.parametrize("folder", [".", "artifacts/t/out", "data/out", "stages", "params.yaml/out"])
def test_the_pipelines_own_folders_are_refused(tmp_path, folder):
    (tmp_path / "params.yaml").touch()
    check_destination(tmp_path, tmp_path / "deploy")
    with pytest.raises(UserError, match="Name a folder"):
        check_destination(tmp_path, tmp_path / folder)


@pytest.mark.parametrize("folder", ["loop", "loop/out", "dangling", "x" * 300, "new/" + "x" * 300])
def test_a_path_that_cannot_be_a_folder_gets_a_message(tmp_path, folder):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("nowhere")
    new = an_export(tmp_path / "made", NEW)
    with pytest.raises(UserError, match=r"[Nn]ame a(nother)? folder"):
        check_destination(tmp_path / "project", tmp_path / folder)
        place(new, tmp_path / folder)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dangling", "loop", "made"]


@pytest.mark.pipeline
def test_a_full_disk_leaves_the_earlier_export(tmp_path, small_disk):  # noqa: F811
    place(an_export(tmp_path / "old", OLD), small_disk / "app")
    large = an_export(tmp_path / "new", NEW | {"model.onnx": "0" * (25 << 20)})
    for folder in ("app", "other/app"):
        with pytest.raises(UserError, match="app: its disk is full"):
            place(large, small_disk / folder)
    assert contents(small_disk / "app") == contents(tmp_path / "old") and not (small_disk / "other").exists()
