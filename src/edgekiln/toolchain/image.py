"""Builds a toolchain's image on first use, and moves images between machines, so that each is built once."""

import hashlib
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from edgekiln import environment
from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import cache_folder, locked, remove, replacing
from edgekiln.ignore import visible_files
from edgekiln.programs import last_line, run_with_progress
from edgekiln.toolchain import conda, sdk
from edgekiln.toolchain.engine import BASE_LABEL, PLATFORM, Engine, find_sdk_image
from edgekiln.toolchain.spec import DEBIAN_PYTHON, Toolchain
from edgekiln.toolchain.wheels import download_wheels

INSTALL_LABEL = "edgekiln.install"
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


def ensure_image(engine: Engine, toolchain: Toolchain) -> None:
    """Makes `toolchain.tag` exist: from EDGEKILN_REGISTRY if that has it, or else by building it."""
    if toolchain.sdk_image:
        find_sdk_image(engine, toolchain)
        return
    context = cache_folder("contexts") / f"{engine.program}-{toolchain.name}-{toolchain.version}"
    with locked(context.with_name(f"{context.name}.lock"), f"building {toolchain.tag}"):
        if engine.has(toolchain.tag) or _pulled(engine, toolchain):
            return
        toolchain.check_unchanged()
        sdk.check(toolchain)
        remove(context)
        try:
            _build(engine, toolchain, context)
        finally:
            remove(context)


def _pulled(engine: Engine, toolchain: Toolchain) -> bool:
    registry = os.environ.get("EDGEKILN_REGISTRY")
    if not registry or toolchain.is_licensed:
        return False
    try:
        pull(engine, toolchain, registry)
    except UserError as error:
        say(f"  {registry} did not supply it ({last_line(str(error))[:160]})")
        return False
    return True


def _build(engine: Engine, toolchain: Toolchain, context: Path) -> None:
    started = time.monotonic()
    say(f"Building the {toolchain.name} toolchain as {toolchain.tag}. This happens once.")
    base = ensure_base(engine, toolchain)
    _fill_context(toolchain, context, base.python_version)
    run_with_progress(
        [
            *(engine.program, "build", "--platform", PLATFORM, "--network=none", "--force-rm"),
            # Given a platform, Podman would look for a newer base, even for one that was made here.
            *(["--pull-never"] if engine.is_podman() else []),
            *("--build-arg", f"BASE={base.image}", "--label", f"{BASE_LABEL}={base.description}"),
            *("--build-arg", f"BUILD={toolchain.tag}", "--tag", toolchain.tag, context),
        ],
        "installing the packages into the image",
    )
    # If the packages were installed in a stage of their own, the classic builder keeps it, at the image's size.
    engine.ask("image", "prune", "--force", "--filter", f"label={INSTALL_LABEL}={toolchain.tag}")
    say(f"Built {toolchain.tag} on {base.description} in {time.monotonic() - started:.0f} s.")


def _fill_context(toolchain: Toolchain, context: Path, python_version: str) -> None:
    """Only the files that the tag's hash covers are copied."""
    (context / "wheels").mkdir(parents=True)
    for source in visible_files(toolchain.project, toolchain.folder):
        target = context / source.relative_to(toolchain.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    if toolchain.sdk is not None:
        sdk.fill_context(toolchain, context, python_version)
    else:
        download_wheels(toolchain.folder / "requirements.txt", python_version, context / "wheels")
    if toolchain.uses_conda:
        conda.fill_context(toolchain, context)


@dataclass(frozen=True)
class Base:
    image: str
    python_version: str
    description: str


def ensure_base(engine: Engine, toolchain: Toolchain) -> Base:
    """The image that a toolchain is built on: the pinned one, or a Debian 12 made here if no registry answers."""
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
    mirror = os.environ.get("EDGEKILN_DEBIAN_MIRROR")
    with replacing(archive) as partial:
        run_with_progress(
            [*MMDEBSTRAP, f"--include={','.join(packages)}", "bookworm", partial, *([mirror] if mirror else [])],
            "making a Debian 12 base with mmdebstrap",
            "If Debian's servers cannot be reached from here, set EDGEKILN_DEBIAN_MIRROR.",
            env={**os.environ, "SOURCE_DATE_EPOCH": SOURCE_DATE_EPOCH},
        )


def remote_tag(toolchain: Toolchain, registry: str) -> str:
    if "://" in registry:
        raise UserError(f"name the registry as HOST/PATH, without {registry.partition('://')[0]}://.")
    return f"{registry.rstrip('/')}/{toolchain.tag}"


def push(engine: Engine, toolchain: Toolchain, registry: str) -> None:
    remote = remote_tag(toolchain, registry)
    _tag(engine, toolchain.tag, remote)
    try:
        advice = f"Check the address, and log in with `{engine.program} login`."
        run_with_progress([engine.program, "push", remote], f"pushing {remote}", advice)
    finally:
        engine.ask("rmi", remote)


def pull(engine: Engine, toolchain: Toolchain, registry: str) -> None:
    remote = remote_tag(toolchain, registry)
    run_with_progress([engine.program, "pull", "--platform", PLATFORM, remote], f"pulling {remote}")
    _tag(engine, remote, toolchain.tag)
    engine.ask("rmi", remote)


def save(engine: Engine, toolchains: list[Toolchain], archive: Path) -> None:
    several = ["--multi-image-archive"] if engine.is_podman() else []
    tags = [toolchain.tag for toolchain in toolchains]
    with replacing(archive) as partial:
        run_with_progress([engine.program, "save", *several, "--output", partial, *tags], f"saving {', '.join(tags)}")


def load(engine: Engine, archive: Path) -> None:
    if not archive.is_file():
        raise UserError(f"there is no file {archive}. `edgekiln toolchain save` writes one.")
    advice = "Was it written by `edgekiln toolchain save`, and copied whole?"
    run_with_progress([engine.program, "load", "--input", archive], f"loading {archive}", advice)


def _tag(engine: Engine, image: str, name: str) -> None:
    answer = engine.ask("tag", "--", image, name)
    if answer.returncode:
        raise UserError(f"{name} cannot name an image: {answer.stderr.strip()}")
