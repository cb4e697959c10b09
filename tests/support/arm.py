"""An ARM64 Python under QEMU's user mode, as a Cortex-A76. It needs no binfmt entry, and is cached between runs."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys

from edgekiln.files import cache_folder, locked, remove
from tests.support.needs import need

CPU = "cortex-a76"
PACKAGES = "python3.11,libstdc++6,zlib1g"
# ONNX Runtime crashes at import if this file describes the x86 host. QEMU looks for it under the root first.
CPUINFO = """processor\t: {index}
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""


def arm_python(*requirements):
    """A script to run in place of `python`, with the aarch64 wheels of these requirements, such as `numpy==2.4.6`."""
    need(shutil.which("qemu-aarch64") and shutil.which("mmdebstrap"), "qemu-user and mmdebstrap")
    cache = cache_folder("arm64")
    root, folder = cache / "root", cache / hashlib.sha256(" ".join(sorted(requirements)).encode()).hexdigest()[:16]
    with locked(cache / "lock", "making an ARM64 Python"):
        if not (root / "proc/cpuinfo").is_file():
            _extract_debian(root)
        if not (folder / "python").is_file():
            _install(requirements, folder / "packages")
            _write_launcher(root, folder)
    return folder / "python"


def _extract_debian(root):
    remove(root)
    mirror = os.environ.get("EDGEKILN_DEBIAN_MIRROR", "").split()
    options = ["--quiet", "--variant=extract", "--architectures=arm64", f"--include={PACKAGES}"]
    subprocess.run(["mmdebstrap", *options, "bookworm", root, *mirror], check=True)
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(CPUINFO.format(index=index) for index in range(os.cpu_count())))


def _install(requirements, folder):
    platform = ["--python-platform=aarch64-manylinux_2_36", "--python-version=3.11", "--only-binary=:all:"]
    uv = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable]
    subprocess.run([*uv, *platform, "--target", folder, *requirements], check=True)


def _write_launcher(root, folder):
    system, packages = shlex.quote(str(root)), shlex.quote(str(folder / "packages"))
    (folder / "python").write_text(
        "#!/bin/sh\n"
        f'export PYTHONHOME={system}/usr PYTHONPATH={packages}"${{PYTHONPATH:+:$PYTHONPATH}}" ORT_DISABLE_TELEMETRY=1\n'
        f'exec qemu-aarch64 -cpu {CPU} -L {system} {system}/usr/bin/python3.11 -s "$@"\n'
    )
    (folder / "python").chmod(0o755)
