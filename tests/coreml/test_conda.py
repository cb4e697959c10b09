"""The conda-forge lock of the torch toolchain."""

import pytest

from edgekiln.errors import UserError
from edgekiln.toolchain import conda
from edgekiln.toolchain.spec import Toolchain
from tests.support.project import REPOSITORY

FOLDER = REPOSITORY / "docker/coreml-torch"


def test_torch_is_locked_to_a_cpu_build_with_no_address():
    packages = {package.name: package for package in conda.read_lock(FOLDER)}
    assert packages["pytorch"].build.startswith("cpu_")
    assert not any("cuda" in name for name in packages)
    assert "://" not in (FOLDER / "conda.lock").read_text()


def test_a_lock_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "conda.lock").write_text((FOLDER / "conda.lock").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert conda.read_lock(tmp_path) == conda.read_lock(FOLDER)


@pytest.mark.parametrize("line", ["pip 26.2.1 pyh8b19718_0", f"../pip 1 0 noarch conda {'0' * 64}", "<<<<<<< HEAD"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "conda.lock").write_text(f"# A comment\n{line}\n")
    with pytest.raises(UserError, match=r"conda\.lock:2: expected"):
        conda.read_lock(tmp_path)


def test_without_micromamba_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    message = conda.diagnose(Toolchain.named(REPOSITORY, "coreml-torch"))
    assert "Install it" in message and "`toolchain: coreml`" in message
