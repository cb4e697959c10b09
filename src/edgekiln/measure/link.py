"""The host's side of a measurement. It takes one connection, so that `ssh` asks for a password only once.

To the device go the agent's source, the request as a line of JSON, and a tar stream of files. Back come the result on
one line and, for the holdout, a tar stream of outputs. The remote shell sees only the path of a Python, quoted.
A marker ends both streams, since `ssh` itself waits for any background job that a login script has started.
"""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.measure import agent

SSH_OPTIONS = (
    *("-T", "-oConnectTimeout=20", "-oServerAliveInterval=10", "-oServerAliveCountMax=3"),
    # A command in the user's configuration, such as tmux, cannot stand beside this one.
    "-oRemoteCommand=none",
)
END = "edgekiln-end: "
# For `sh`, since the user's own shell may spell the exit status otherwise.
THEN_END = f'"$@"; end="{END}$?"; echo "$end"; echo "$end" >&2'
EXIT_OLD_PYTHON, EXIT_NO_COMMAND, EXIT_SSH = 4, (126, 127), 255
# Any Python can run this, and any shell passes it on unchanged within single quotes.
LOADER = (
    "import sys;sys.version_info>=(3,10) or (sys.stderr.write(sys.version.split()[0]),sys.exit({status}));"
    "sys.path[:]=filter(None,sys.path);exec(sys.stdin.buffer.read({size}))"
)
SHOWN_LINES = 20
STOP_SECONDS = 10


@dataclass(frozen=True)
class Device:
    label: str
    host: str | None = None
    """None for this machine."""
    ssh_config: Path | None = None
    python: str | None = None

    @property
    def program(self) -> str:
        if self.host is None:
            return str(Path(self.python).expanduser()) if self.python else sys.executable
        # A remote command starts in the home folder, and quoting keeps the shell from expanding a tilde.
        return re.sub(r"^~/", "./", self.python or "python3")

    def command(self, code: str) -> list[str]:
        command = [self.program, "-c", code]
        if self.host is None:
            return command
        config = ["-F", str(self.ssh_config)] if self.ssh_config else []
        return ["ssh", *config, *SSH_OPTIONS, "--", self.host, shlex.join(["sh", "-c", THEN_END, "sh", *command])]


@dataclass
class _Said:
    """What came on standard error."""

    lines: deque[str]
    started: bool = False
    error: str = ""
    status: int | None = None
    """The remote command's, once it has ended."""


def exchange(device: Device, request: Mapping[str, Any], files: Mapping[str, Path], outputs: Path) -> bytes:
    """Gives the result, and puts any outputs into that folder."""
    source = Path(agent.__file__).read_bytes()
    command = device.command(LOADER.format(status=EXIT_OLD_PYTHON, size=len(source)))
    if shutil.which(command[0]) is None:
        raise UserError("`ssh` is not installed here." if device.host else f"--python: {command[0]} is not a program.")
    if missing := [path for path in files.values() if not path.is_file()]:
        raise UserError(f"{missing[0]} is missing. Run `dvc pull` to fetch it.")
    pipe, said = subprocess.PIPE, _Said(deque(maxlen=SHOWN_LINES))
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
    assert process.stdin and process.stdout and process.stderr
    with ThreadPoolExecutor(2) as pool, process.stdout:
        listening = pool.submit(_listen, process, device.label, said)
        sending = pool.submit(_send, process.stdin, source + json.dumps(request).encode() + b"\n", files)
        try:
            result = _receive(process.stdout, outputs, request["holdout"])
            listening.result()
            status = process.wait() if said.status is None else said.status
        finally:
            _stop(process)
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()
    sending.result()
    if status or result is None:
        raise UserError(f"{_explain(device, status, said)}\nNothing was recorded.")
    return result


def _send(stream: IO[bytes], start: bytes, files: Mapping[str, Path]) -> None:
    """The stream then stays open, since the agent takes its end as the sign that the host has gone."""
    try:
        stream.write(start)
        with tarfile.open(fileobj=stream, mode="w|", dereference=True) as archive:
            for name, path in files.items():
                archive.add(path, name)
        stream.flush()
    except BaseException as error:
        with contextlib.suppress(OSError):
            stream.close()
        if not isinstance(error, BrokenPipeError):
            raise


def _listen(process: subprocess.Popen[bytes], label: str, said: _Said) -> None:
    assert process.stderr
    with process.stderr as stream:
        for line in (each.decode(errors="replace").strip() for each in stream):
            if ended := re.fullmatch(rf"(.*){END}(\d+)", line):
                said.lines.extend(filter(None, [ended[1]]))
                said.status = int(ended[2])
                if said.status:
                    # The rest of the outputs will never come.
                    process.terminate()
                return
            if agent.PROGRESS in line:
                said.started = True
                said.lines.clear()
                say(f"{label}: {line.partition(agent.PROGRESS)[2]}")
            elif agent.ERROR in line:
                said.error = json.loads(line.partition(agent.ERROR)[2])
            elif line:
                said.lines.append(line)


def _receive(stream: IO[bytes], outputs: Path, with_outputs: bool) -> bytes | None:
    """A login script may print before the agent does."""
    marker = agent.RESULT.encode()
    last = next((line for line in stream if marker in line or END.encode() in line), b"")
    result = last.partition(marker)[2] or None
    outputs.mkdir()
    if not (result and with_outputs):
        return result
    # A stream that is cut short shows in the exit status.
    with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if re.fullmatch(r"\d+\.npz", member.name) and (content := member.isfile() and archive.extractfile(member)):
                with (outputs / member.name).open("wb") as file:
                    shutil.copyfileobj(content, file)
    return result


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _explain(device: Device, status: int, said: _Said) -> str:
    name = f"{device.label} ({device.host})" if device.host else device.label
    details = "".join(f"\n    {line}" for line in said.lines)
    if said.error:
        return f"on {name}, {said.error}"
    if status == EXIT_SSH and device.host:
        if said.started:
            return f"the link to {name} dropped. Check the device and the network, then measure again.{details}"
        return f"`ssh` could not connect to {name}. Check that `ssh {shlex.quote(device.host)}` works.{details}"
    remedy = "Install Python 3.10 or later there, or name one with --python."
    if not said.started and status in EXIT_NO_COMMAND:
        return f"{name} has no {device.program}. {remedy}"
    if not said.started and status == EXIT_OLD_PYTHON and said.lines:
        return f"{device.program} on {name} is version {said.lines[-1]}. {remedy}"
    return f"{device.program} on {name} ended with status {status}, and gave no result.{details}"
