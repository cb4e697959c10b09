"""Other programs that the host calls: pip, uv, mmdebstrap, the container engine, git and DVC."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.progress import MARK, WATCHED, status_line

Command = Sequence[str | Path]

WATCHED_SECONDS, LOG_SECONDS = 0.5, 30
SHOWN_LINES = 15


def capture(
    command: Command,
    cwd: Path | None = None,
    timeout: float | None = None,
    *,
    text: str = "",
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs a quick command on `text`. One that is missing, or does not answer in time, has simply failed."""
    try:
        return subprocess.run(
            command, cwd=cwd, timeout=timeout, env=env, input=text, capture_output=True, errors="replace"
        )
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]} is not installed")
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 124, "", f"no answer in {timeout:.0f} s")


def git(folder: Path, *arguments: str | Path) -> str:
    """What it prints. Empty if it fails."""
    done = capture(["git", *arguments], folder)
    return "" if done.returncode else done.stdout.rstrip("\n")


def git_file(folder: Path, revision: str, path: str) -> bytes | None:
    """The file as a revision has it or, with none, as the index does."""
    shown = subprocess.run(["git", "cat-file", "blob", f"{revision}:./{path}"], cwd=folder, capture_output=True)
    return None if shown.returncode else shown.stdout


def run_with_progress(
    command: Command, activity: str, advice: str = "", *, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> None:
    """Runs a long command, showing its latest line now and then, and its last lines if it fails."""
    say(f"  {activity}")
    started = time.monotonic()
    with status_line(activity), tempfile.NamedTemporaryFile(prefix="edgekiln-", suffix=".log") as log:
        is_watched = WATCHED in os.environ
        process = subprocess.Popen(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _ends_within(process, WATCHED_SECONDS if is_watched else LOG_SECONDS):
                latest = "".join(filter(str.isprintable, "".join(_lines(Path(log.name))[-1:])))[:100]
                say(MARK + latest if is_watched else f"    {time.monotonic() - started:3.0f} s  {latest}")
            if is_watched:
                say(MARK)
        finally:
            process.terminate()
            process.wait()
        if process.returncode:
            shown = "".join(f"\n    {line}" for line in _lines(Path(log.name))[-SHOWN_LINES:])
            raise UserError(f"{activity} failed:{shown}\n{advice}".rstrip())


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def _lines(log: Path) -> list[str]:
    return [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()]
