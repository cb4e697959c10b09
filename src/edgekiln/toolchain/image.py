"""Builds a toolchain's image on first use."""

import os
import shutil
import time
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import cache_folder, locked, remove
from edgekiln.ignore import visible_files
from edgekiln.programs import last_line, run_with_progress
from edgekiln.toolchain import conda, sdk
from edgekiln.toolchain.base import ensure_base
from edgekiln.toolchain.engine import BASE_LABEL, PLATFORM, Engine
from edgekiln.toolchain.sdk_image import find_sdk_image
from edgekiln.toolchain.spec import Toolchain
from edgekiln.toolchain.transfer import pull
from edgekiln.toolchain.wheels import download_wheels

INSTALL_LABEL = "edgekiln.install"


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
