"""Steps start from cached bytecode, which can be neither stale nor a way out of the sandbox."""

import os

import pytest

from stages.config.references import cached_references, references
from tests.host.standin import REPOSITORY

pytestmark = pytest.mark.pipeline

REPORT = """
    compiled = []
    sys.addaudithook(lambda event, arguments: event == "compile" and compiled.append(arguments[1]))
    from stages import helper
    (out / "result").write_text(f"{helper.VALUE} {len(compiled)} {helper.fail.__code__.co_filename == helper.__file__}")
"""


def write_helper(project, value):
    """Each version has the same size and time, which is all that Python's usual check looks at."""
    project.write("stages/helper.py", f"VALUE = {value}\ndef fail(): ...\n")
    os.utime(project.root / "stages/helper.py", (0, 0))


def test_a_step_compiles_nothing_and_follows_every_edit(standin):
    standin.stage(REPORT)
    for value in (1, 2):
        write_helper(standin, value)
        standin.run()
        assert standin.output() == f"{value} 0 True"
    assert not list(standin.root.rglob("*.pyc"))


def test_what_a_step_writes_never_reaches_the_next_step_or_the_cache(local, tmp_path):
    (tmp_path / "mine").mkdir()
    write_helper(local, 1)
    swap = f"""
        import shutil
        shutil.rmtree(scratch / "launcher")
        (scratch / "launcher").symlink_to({str(tmp_path / "mine")!r})
    """
    local.stage(swap, REPORT)
    local.run()
    assert local.output() == "1 0 True"
    assert list((tmp_path / "mine").iterdir()) == []


def test_a_damaged_cache_only_costs_time(local, tmp_path):
    write_helper(local, 1)
    local.stage(REPORT)
    local.run(EDGEKILN_CACHE=str(tmp_path / "cache"))
    for entry in (tmp_path / "cache/bytecode").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:60])
    local.run(EDGEKILN_CACHE=str(tmp_path / "cache"))
    assert local.output() == "1 1 True"


def test_a_syntax_error_fails_only_the_step_that_imports_it(local):
    local.write("stages/helper.py", "def (")
    local.stage("(out / 'result').write_text('fine')")
    local.run()
    local.stage(REPORT)
    assert "SyntaxError" in local.run(status=1)


def test_cached_references_are_those_of_the_source(tmp_path):
    path = "stages/lib/declare/task.py"
    source, read = (REPOSITORY / path).read_bytes(), cached_references.__wrapped__
    assert read(source, path, tmp_path) == read(source, path, tmp_path) == references(source, path)
    assert "stages.new" in read(source + b"import stages.new\n", path, tmp_path).modules
    for entry in tmp_path.iterdir():
        entry.write_text("[")
    assert read(source, path, tmp_path) == references(source, path)
