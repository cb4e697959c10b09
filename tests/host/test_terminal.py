"""What a build leaves on a real terminal, which a pseudo-terminal and an emulator of its screen stand for."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pyte
import pytest

from tests.host.team import LOCAL, build_example, built_once, copy_of, edit, plant, use_remote

pytestmark = pytest.mark.pipeline

LINES = 200
SLOW = """
    if job.stage == "quantize":
        import time
        from stages.lib.step.console import progress
        for _ in progress(range(10), 10, "counting"):
            time.sleep(0.1)
        time.sleep(1.5)
"""


def on_terminal(project, *arguments, columns=200):
    """The lines that are left on the screen, and every line that was on it at some time."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", LINES, columns, 0, 0))
    env = (
        {key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES")} | LOCAL | {"TERM": "xterm"}
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    screen, seen = pyte.Screen(columns, LINES), set()
    stream = pyte.ByteStream(screen)
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=project.root, env=env, **streams) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while output := os.read(ours, 1 << 16):
                stream.feed(output)
                seen.add("".join(screen.buffer[screen.cursor.y][x].data for x in range(columns)).rstrip())
                seen.add("".join(screen.buffer[screen.cursor.y - 1][x].data for x in range(columns)).rstrip())
    os.close(ours)
    left = [line.rstrip() for line in screen.display if line.strip()]
    assert process.returncode == 0 and not screen.cursor.hidden, left
    return left, "\n".join(seen)


@pytest.fixture
def slow(tmp_path_factory, tmp_path):
    project = copy_of(built_once(tmp_path_factory, build_example), tmp_path / "project")
    plant(project, SLOW)
    del project.params["cut"]
    project.write_params(project.params)
    return project


def test_a_build_shows_its_progress_and_leaves_only_its_lines(slow, tmp_path):
    use_remote(slow, tmp_path / "remote")
    left, seen = on_terminal(slow, "edgekiln", "build", "--push")
    assert re.search(r"quantize@int8 +\d+ s +counting: \d of 10", seen) and re.search(r"\d+ of 12 stages", seen)
    stages = left[: next(index for index, line in enumerate(left) if line.startswith("Stages: "))]
    assert all(re.match(r"\[\d+/12\] \S+ \w+|  \S+ \| |onnx toolchain", line) for line in stages), stages
    assert len(left) < 35 and not any(re.search(r"counting|%\||/s\]|━", line) for line in left)


def test_a_silent_stage_of_dvc_repro_shows_its_time(slow):
    edit(slow.root / "stages/step.py", "time.sleep(1.5)", "time.sleep(2.5)")
    left, seen = on_terminal(slow, "dvc", "repro", "quantize@int8")
    assert "counting: " in seen and len(set(re.findall(r"quantize@int8 +(\d+) s$", seen, re.MULTILINE))) >= 2
    assert not any(re.search(r"counting|quantize@int8 +\d+ s", line) for line in left)


def test_a_narrow_terminal_gets_every_cell_of_the_results_under_its_heading(example):
    def cells(lines):
        found, headings = {}, []
        for row in (re.split(r" {2,}", line) for line in lines):
            headings = row if row[0] == "target" else headings
            found |= dict(zip(headings, row, strict=True)) if row[0] == "int8" and "metric" not in headings else {}
        return found

    wide, narrow = (on_terminal(example, "edgekiln", "check", columns=columns)[0] for columns in (200, 50))
    assert len("  ".join(cells(wide))) > 50 and cells(narrow) == cells(wide)


def test_a_log_gets_no_progress_from_a_short_wait(slow):
    printed = slow.edgekiln("build", "quantize@int8", env=LOCAL).stdout
    assert "quantize@int8 built" in printed and not re.search("counting|[\x1b\x1f\r]", printed)
