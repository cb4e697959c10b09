"""The image that a toolchain is built on: the pinned one, or a Debian 12 made here if no registry answers."""

import hashlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from edgekiln import environment
from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import cache_folder, locked
from edgekiln.programs import last_line, run_with_progress
from edgekiln.toolchain.engine import PLATFORM, Engine
from edgekiln.toolchain.spec import DEBIAN_PYTHON, Toolchain

# A manylinux wheel may count on libstdc++ and zlib.
DEBIAN_PACKAGES = ("libstdc++6", "python3", "python3-venv", "zlib1g")
MMDEBSTRAP = (
    "mmdebstrap",
    "--variant=essential",
    "--architectures=amd64",
    "--format=tar",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*/LC_MESSAGES/*",
)
# Any fixed time makes the same packages give the same tar. This is Debian 12's release.
SOURCE_DATE_EPOCH = "1686355200"


@dataclass(frozen=True)
class Base:
    image: str
    python_version: str
    description: str


def ensure_base(engine: Engine, toolchain: Toolchain) -> Base:
    wanted = environment.choice("EDGEKILN_BASE", "auto", "registry", "debian")
    pinned, packages = toolchain.base_image, toolchain.system_packages
    if wanted == "debian":
        return _debian(engine, packages)
    if not engine.has(pinned):
        if wanted == "auto" and engine.has(f"edgekiln-debian:{_debian_digest(packages)}"):
            say("  using Debian 12 as the base, as this machine has before (EDGEKILN_BASE=registry pulls instead)")
            return _debian(engine, packages)
        try:
            run_with_progress([engine.program, "pull", "--platform", PLATFORM, pinned], f"pulling {_short(pinned)}")
        except UserError as error:
            if wanted == "registry":
                raise
            say(f"  no registry answered ({last_line(str(error))[:160]}), so the base is Debian 12")
            return _debian(engine, packages)
    return Base(_with_packages(engine, pinned, packages), toolchain.python_version, _short(pinned))


def _short(image: str) -> str:
    return image.partition("@")[0]


def _digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _with_packages(engine: Engine, pinned: str, packages: list[str]) -> str:
    """Adds system packages to the base. Only this build has a network, since apt needs one."""
    if not packages:
        return pinned
    tag = f"edgekiln-base:{_digest(pinned, *packages)}"
    if not engine.has(tag):
        with tempfile.TemporaryDirectory() as context:
            Path(context, "Dockerfile").write_text(
                f"FROM {pinned}\n"
                "RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "
                f"{' '.join(packages)} && rm -rf /var/lib/apt/lists/*\n"
            )
            command = [engine.program, "build", "--platform", PLATFORM, "--force-rm", "--tag", tag, context]
            run_with_progress(command, "adding system packages to the base")
    return tag


def _debian_digest(extra: list[str]) -> str:
    return _digest(*MMDEBSTRAP, *sorted({*DEBIAN_PACKAGES, *extra}))


def _debian(engine: Engine, extra: list[str]) -> Base:
    digest = _debian_digest(extra)
    tag = f"edgekiln-debian:{digest}"
    archive = cache_folder("bases") / f"debian-{digest}.tar"
    with locked(archive.with_suffix(".lock"), "making the Debian base"):
        if not engine.has(tag):
            if not archive.is_file():
                _bootstrap([*DEBIAN_PACKAGES, *extra], archive)
            run_with_progress([engine.program, "import", archive, tag], "importing the Debian base")
    return Base(tag, DEBIAN_PYTHON, "Debian 12")


def _bootstrap(packages: list[str], archive: Path) -> None:
    if not shutil.which("mmdebstrap"):
        raise UserError(
            "the base image cannot be pulled, and making one from Debian needs mmdebstrap. Do one of these:\n"
            "  install it: apt-get install mmdebstrap\n"
            "  bring the images from another machine: edgekiln toolchain save, then edgekiln toolchain load\n"
            "  build without containers: export EDGEKILN_RUNTIME=local"
        )
    partial = archive.with_suffix(".partial")
    mirror = os.environ.get("EDGEKILN_DEBIAN_MIRROR")
    try:
        run_with_progress(
            [*MMDEBSTRAP, f"--include={','.join(packages)}", "bookworm", partial, *([mirror] if mirror else [])],
            "making a Debian 12 base with mmdebstrap",
            "If Debian's servers cannot be reached from here, set EDGEKILN_DEBIAN_MIRROR.",
            env={**os.environ, "SOURCE_DATE_EPOCH": SOURCE_DATE_EPOCH},
        )
        partial.replace(archive)
    finally:
        partial.unlink(missing_ok=True)
