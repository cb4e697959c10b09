"""What the benchmarks share."""

import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgekiln.run.step import FIXED_VARIABLES

REPOSITORY = Path(__file__).parents[1]
# DVC starts `edgekiln` by its name.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# Linux starts a child's peak memory at its parent's, so the parent must be small.
USAGE_LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", usage.ru_utime + usage.ru_stime, usage.ru_maxrss, sep="\\0", end="")
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    output: str


def measure(*arguments: str | Path, cwd: Path = REPOSITORY, python: str | Path = sys.executable) -> Usage:
    """Runs Python with these arguments in a process of its own, so that its peak memory is its own."""
    environment = os.environ | FIXED_VARIABLES | {"PYTHONPATH": str(REPOSITORY)}
    started = time.perf_counter()
    command = [sys.executable, "-S", "-c", USAGE_LAUNCHER, python, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"failed: python {' '.join(map(str, arguments))}")
    output, cpu_seconds, peak_kb = done.stdout.rsplit("\0", 2)
    return Usage(time.perf_counter() - started, float(cpu_seconds), int(peak_kb) / 1024, output)


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores{', VNNI' if 'vnni' in info else ''}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as the docs hold it."""
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(f"\n{machine()}")
