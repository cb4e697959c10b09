"""Toolchains that take packages from conda-forge, through micromamba.

`python -m edgekiln.toolchain.conda docker/NAME` solves that folder's conda.in, and writes its conda.lock.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from edgekiln.errors import UserError
from edgekiln.files import link_or_copy, sha256
from edgekiln.programs import run_with_progress
from edgekiln.toolchain.spec import Toolchain

CHANNEL = "conda-forge"
PLATFORM = "linux-64"
# A static build, which installs the other packages inside an image. It is locked with them, and is not installed.
INSTALLER = "micromamba"
INSTALLER_SPEC = "micromamba=2.9.0=0"
# The glibc of the base image, whatever the host has.
GLIBC = "2.36"
LOCK_LINE = re.compile(r"(\w[\w.-]*) (\w[\w.+!]*) (\w[\w.+]*) (linux-64|noarch) (conda|tar\.bz2) ([0-9a-f]{64})")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    build: str
    subdir: str
    suffix: str
    sha256: str

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}-{self.build}.{self.suffix}"


def diagnose(toolchain: Toolchain) -> str | None:
    """Why the toolchain's conda packages cannot be fetched here, or None."""
    if shutil.which("micromamba"):
        return None
    return (
        f"the {toolchain.name} toolchain needs micromamba, which is not on PATH. Install it "
        f"(`brew install micromamba`, or see Micromamba Installation in the Mamba user guide){_or_else(toolchain)}."
    )


def _or_else(toolchain: Toolchain) -> str:
    return f", or {toolchain.manifest.alternative}" if toolchain.manifest.alternative else ""


def create(toolchain: Toolchain, prefix: Path) -> None:
    """Makes the environment of the `local` runtime. It cannot be moved afterwards."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UserError(
            f"{toolchain.folder / 'conda.lock'} is for Linux on x86-64. Run this toolchain in a container "
            f"(EDGEKILN_RUNTIME=docker){_or_else(toolchain)}."
        )
    if problem := diagnose(toolchain):
        raise UserError(problem)
    packages = [package for package in read_lock(toolchain.folder) if package.name != INSTALLER]
    _install(packages, prefix)


def fill_context(toolchain: Toolchain, context: Path) -> None:
    """Adds conda/ to an image's build context: the locked packages, the list of them, and their installer."""
    if problem := diagnose(toolchain):
        raise UserError(problem)
    packages = read_lock(toolchain.folder)
    with tempfile.TemporaryDirectory() as scratch:
        _install(packages, Path(scratch, "unused"), "--download-only", "--platform", PLATFORM)
    caches = [Path(folder) for folder in _json("info")["package cache"]]
    folder = context / "conda"
    folder.mkdir()
    listed = ["@EXPLICIT"]
    for package in packages:
        archive = _downloaded(package, caches)
        if package.name == INSTALLER:
            _extract_installer(archive, folder / INSTALLER)
        else:
            link_or_copy(archive, folder / package.file_name)
            listed.append(f"/context/conda/{package.file_name}")
    (folder / "packages.txt").write_text("\n".join(listed) + "\n")


def read_lock(folder: Path) -> list[Package]:
    path = folder / "conda.lock"
    packages = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        if not (match := LOCK_LINE.fullmatch(" ".join(fields))):
            raise UserError(
                f"{path}:{number}: expected name, version, build, platform, format and SHA-256. "
                f"Restore the file from git, or write it again with `python -m {__spec__.name} {folder}`."
            )
        packages.append(Package(*match.groups()))
    return packages


def write_lock(folder: Path) -> None:
    """Leaves out what requirements.txt pins, so that each package has one source."""
    pinned = set(re.findall(r"^([\w.-]+)==", (folder / "requirements.txt").read_text(), flags=re.MULTILINE))
    solved = _solve("--file", str(folder / "conda.in")) + _solve("--no-deps", INSTALLER_SPEC)
    lines = [" ".join(astuple(package)) for package in solved if canonicalize_name(package.name) not in pinned]
    header = f"# From {CHANNEL}, in the order of installation: name, version, build, platform, format, SHA-256."
    (folder / "conda.lock").write_text("\n".join([header, *lines]) + "\n")


def _solve(*specs: str) -> list[Package]:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--dry-run", "--prefix", f"{scratch}/unused", "--platform", PLATFORM]
        solution = _json("create", *options, "--override-channels", "--channel", CHANNEL, *specs)
    return [
        Package(
            **{key: record[key] for key in ("name", "version", "build", "subdir", "sha256")},
            suffix="conda" if record["fn"].endswith(".conda") else "tar.bz2",
        )
        for record in solution["actions"]["LINK"]
    ]


def _install(packages: Sequence[Package], prefix: Path, *options: str) -> None:
    channel = _channel_address()
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "packages.txt")
        addresses = [f"{channel}/{package.subdir}/{package.file_name}#{package.sha256}" for package in packages]
        listing.write_text("\n".join(["@EXPLICIT", *addresses]) + "\n")
        run_with_progress(
            ["micromamba", "create", "--yes", "--prefix", prefix, "--file", listing, *options],
            f"fetching {len(packages)} locked packages from {CHANNEL}",
            "Check the network. micromamba reads a mirror or a proxy from ~/.condarc.",
        )


def _channel_address() -> str:
    """micromamba knows where the channel is, and a mirror or a proxy is set in its own configuration."""
    for address in _json("info")["channels"]:
        if (channel := address.rpartition("/")[0]).endswith(f"/{CHANNEL}"):
            return str(channel)
    raise UserError(f"micromamba's configuration has no {CHANNEL} channel. Add it to `channels` in ~/.condarc.")


def _downloaded(package: Package, caches: Sequence[Path]) -> Path:
    # Newer versions of micromamba file a package under its host, channel and platform.
    for cache in caches:
        for pattern in ("*/" * depth + package.file_name for depth in range(7)):
            for path in cache.glob(pattern):
                if sha256(path) == package.sha256:
                    return path
    raise UserError(
        f"micromamba's cache holds no {package.file_name} with the locked hash. "
        "Run `micromamba clean --all`, and try again."
    )


def _extract_installer(archive: Path, target: Path) -> None:
    with tarfile.open(archive) as members:
        program = members.extractfile(f"bin/{INSTALLER}")
        assert program is not None
        target.write_bytes(program.read())
    target.chmod(0o755)


def _json(*arguments: str) -> Any:
    environment = {**os.environ, "CONDA_CHANNELS": CHANNEL, "CONDA_OVERRIDE_GLIBC": GLIBC}
    done = subprocess.run(["micromamba", *arguments, "--json"], env=environment, capture_output=True, text=True)
    if done.returncode:
        last_lines = "\n".join((done.stderr or done.stdout).strip().splitlines()[-8:])
        raise UserError(f"`micromamba {arguments[0]}` failed:\n{last_lines}")
    return json.loads(done.stdout)


if __name__ == "__main__":
    write_lock(Path(sys.argv[1]))
