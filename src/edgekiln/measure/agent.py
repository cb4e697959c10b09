"""The device's side of a measurement. It is sent as source, so it uses only the standard library of Python 3.10."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from pathlib import Path
from typing import Any

PROGRESS, ERROR, RESULT = "edgekiln-progress: ", "edgekiln-error: ", "edgekiln-result: "
HOLDOUT = "holdout.json"
READY = ".edgekiln-ready"
SHOWN_LINES = 6
OWN_PACKAGES = "Or install the packages yourself, in versions that suit the device, and pass --no-install."


class Failure(Exception):
    """The message follows 'on DEVICE, '."""


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "edgekiln")
    home = Path(os.environ.get("EDGEKILN_CACHE") or cache, "device").absolute()
    try:
        _say("sending the export")
        _serve(home)
        return 0
    except Failure as failure:
        message = str(failure)
    except OSError as error:
        message = _disk_full(home) if error.errno in (errno.ENOSPC, errno.EDQUOT) else f"{error}."
    except (KeyboardInterrupt, tarfile.TarError):
        message = "the measurement was cut off."
    print(ERROR + json.dumps(message), file=sys.stderr, flush=True)
    return 1


def _serve(home: Path) -> None:
    request, work = json.loads(sys.stdin.buffer.readline()), home / "work"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another measurement to end")
            fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(work, ignore_errors=True)
        try:
            work.mkdir(0o700)
            _unpack(work)
            threading.Thread(target=_end_with_host, daemon=True).start()
            # By the name that the user gave, since that may be a script which starts Python in a way of its own.
            named = str(Path(shutil.which(request["python"]) or sys.executable).absolute())
            _measure(_environment(home, work) if request["install"] else named, work, request)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _unpack(work: Path) -> None:
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
        for member in archive:
            (work / member.name).parent.mkdir(parents=True, exist_ok=True)
            if content := archive.extractfile(member):
                with (work / member.name).open("wb") as file:
                    shutil.copyfileobj(content, file)


def _end_with_host() -> None:
    """With no terminal, sshd sends no signal when the link drops. It only closes standard input."""
    while os.read(0, 1 << 16):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _environment(home: Path, work: Path) -> str:
    """The Python of a virtual environment that has the export's pinned packages."""
    manifest = json.loads((work / "manifest.json").read_bytes())
    shared = manifest["runtime"]["system_packages"]
    listed = [
        (work / name).read_text(encoding="utf-8").splitlines() for name in ("requirements.txt", "constraints.txt")
    ]
    pins = [[line for line in lines if not line.startswith("#")] for lines in listed]
    key = hashlib.sha256(json.dumps([pins, shared, sys.version, sys.base_prefix]).encode()).hexdigest()[:16]
    prefix = home / "environments" / key
    python = str(prefix / "bin/python")
    if (prefix / READY).is_file() and Path(python).exists():
        return python
    _say(f"installing {', '.join(pins[0])} into {prefix}. This happens once.")
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        made = _run([sys.executable, "-m", "venv", *(["--system-site-packages"] if shared else []), str(prefix)], work)
        _require(made, work, "making a virtual environment", f"On Debian, install python3-venv. {OWN_PACKAGES}")
        options = ["--quiet", "--no-input", "--no-cache-dir", "--disable-pip-version-check", "--only-binary=:all:"]
        installed = _run([python, "-m", "pip", "install", *options, "-rrequirements.txt", "-cconstraints.txt"], work)
        _require(installed, work, "installing the pinned packages", f"{_cause(manifest.get('pythons'))} {OWN_PACKAGES}")
        (prefix / READY).touch()
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
    return python


def _cause(pythons: list[str] | None) -> str:
    """Why pip may have failed. It is tried on any Python, since a release may gain wheels."""
    here = sys.version.split()[0]
    if pythons:
        oldest, newest = (tuple(map(int, version.split("."))) for version in pythons)
        if not oldest <= sys.version_info[:2] <= newest:
            return f"They are for Python {pythons[0]} to {pythons[1]}, and it has {here}. Name another with --python."
    return f"Check its network, and that they have wheels for its Python {here}; --python names another."


def _measure(python: str, work: Path, request: dict[str, Any]) -> None:
    script, result = [python, "run.py", f"--threads={request['threads']}"], work / "result.json"
    _say("checking and timing")
    runs = [f"--runs={request['runs']}"] if request["runs"] else []
    timed = _run([*script, "--time", f"--output={result.name}", *runs], work)
    # It also exits with 1 if the check fails, which is a result.
    if not (result.is_file() and result.stat().st_size):
        _require(timed, work, "run.py")
    print(RESULT + json.dumps(json.loads(result.read_bytes())), flush=True)
    if request["holdout"]:
        _say("running the holdout")
        _require(_run([*script, f"--holdout={HOLDOUT}"], work, streams=True), work, "run.py")


def _run(command: list[str], work: Path, streams: bool = False) -> subprocess.CompletedProcess[str]:
    """With `streams`, what it prints goes straight to the host. A board's /tmp is often small, so it is not used."""
    return subprocess.run(
        command,
        cwd=work,
        env={**os.environ, "TMPDIR": str(work)},
        stdin=subprocess.DEVNULL,
        stdout=None if streams else subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    )


def _require(done: subprocess.CompletedProcess[str], work: Path, what: str, advice: str = "") -> None:
    if not done.returncode:
        return
    said = (done.stdout or "") + done.stderr
    if any(os.strerror(number) in said for number in (errno.ENOSPC, errno.EDQUOT)) or _is_nearly_full(work):
        raise Failure(_disk_full(work.parent))
    if done.returncode == -signal.SIGKILL:
        raise Failure(f"{what} was killed, most likely for want of memory.")
    how = f"was ended by {signal.Signals(-done.returncode).name}" if done.returncode < 0 else "failed"
    lines = [line.strip()[:300] for line in said.splitlines() if line.strip()][-SHOWN_LINES:]
    raise Failure(f"{what} {how}. {advice}".rstrip() + "".join(f"\n    {line}" for line in lines))


def _is_nearly_full(folder: Path) -> bool:
    """`venv` hides why it failed, and pip frees what it had unpacked."""
    return shutil.disk_usage(folder).free < 32 << 20


def _disk_full(home: Path) -> str:
    return f"the disk that holds {home} is full. Free some space there, then measure again."


def _say(message: str) -> None:
    print(PROGRESS + message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
