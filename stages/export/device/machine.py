"""What this device is. Its host name is left out, since the record is committed."""

import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any


def device_name() -> str:
    """A board's model, such as 'Raspberry Pi 5 Model B Rev 1.0', or else its processor's."""
    if sys.platform == "darwin":
        name = subprocess.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True).stdout
        return name.decode().strip() or platform.machine()
    board = _text("/proc/device-tree/model").strip("\0 \n")
    named = re.search(r"^model name\s*:\s*(.+)$", _text("/proc/cpuinfo"), re.MULTILINE)
    return board or (" ".join(named[1].split()) if named else platform.machine())


def processor() -> dict[str, str]:
    """ARM's cores have numbers in place of a name, and without them all servers would look alike."""
    cores = re.findall(r"^CPU implementer\s*:\s*(\w+).*?^CPU part\s*:\s*(\w+)", _text("/proc/cpuinfo"), re.M | re.S)
    return {"processor": " ".join(sorted({":".join(core) for core in cores}))} if cores else {}


def system_name() -> str:
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    return f"{system} {platform.machine()}, Python {platform.python_version()}"


def runtime_name(runtime: Mapping[str, Any]) -> str:
    """Each of the runtime's packages, with the version that is installed here."""
    return ", ".join(f"{package} {_version(package)}" for package in runtime["packages"]) or str(runtime["name"])


def peak_memory_bytes() -> int | None:
    """Of this whole process so far. Linux's getrusage would also count the process that started it."""
    if found := re.search(r"^VmHWM:\s*(\d+) kB", _text("/proc/self/status"), re.MULTILINE):
        return int(found[1]) * 1024
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "of an unknown version"


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
