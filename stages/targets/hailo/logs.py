"""Keeping and reading what the SDK prints."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def console_copied_to(log: Path) -> Iterator[None]:
    """Redirects the file descriptors through `tee`, which keeps what native code prints even if it crashes."""
    tee = subprocess.Popen(["tee", "-i", log], stdin=subprocess.PIPE, stdout=2)
    assert tee.stdin is not None
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in saved:
        os.dup2(tee.stdin.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
        tee.stdin.close()
        try:
            tee.wait(timeout=5)
        except subprocess.TimeoutExpired:
            # One of the SDK's worker processes still holds the pipe.
            tee.terminate()
            tee.wait()


def plain_text(paths: list[Path]) -> str:
    """The logs joined, without their colours."""
    text = "\n".join(path.read_text(errors="replace") for path in paths if path.is_file())
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
