"""Moves images between machines, through a registry or a file, so that they are built once."""

from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.programs import run_with_progress
from edgekiln.toolchain.engine import PLATFORM, Engine
from edgekiln.toolchain.spec import Toolchain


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
    partial = archive.absolute().with_name(f"{archive.name}.partial")
    several = ["--multi-image-archive"] if engine.is_podman() else []
    tags = [toolchain.tag for toolchain in toolchains]
    try:
        run_with_progress([engine.program, "save", *several, "--output", partial, *tags], f"saving {', '.join(tags)}")
        partial.replace(archive)
    finally:
        partial.unlink(missing_ok=True)


def load(engine: Engine, archive: Path) -> None:
    if not archive.is_file():
        raise UserError(f"there is no file {archive}. `edgekiln toolchain save` writes one.")
    advice = "Was it written by `edgekiln toolchain save`, and copied whole?"
    run_with_progress([engine.program, "load", "--input", archive], f"loading {archive}", advice)


def _tag(engine: Engine, image: str, name: str) -> None:
    answer = engine.ask("tag", "--", image, name)
    if answer.returncode:
        raise UserError(f"{name} cannot name an image: {answer.stderr.strip()}")
