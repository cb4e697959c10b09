"""The local runtime: a cached virtual environment, made from the same lock as the image."""

import time
from pathlib import Path

from uv import find_uv_bin

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import cache_root, locked, remove
from edgekiln.programs import capture, last_line, run_with_progress
from edgekiln.toolchain.spec import DEBIAN_PYTHON, Toolchain
from edgekiln.toolchain.wheels import INDEX_ADVICE

READY = ".edgekiln-ready"
PLATFORM_ADVICE = (
    "If a package has no wheel for this machine, use a container (EDGEKILN_RUNTIME=docker). "
    "On a Mac, the local runtime needs Apple silicon and macOS 14 or later."
)


def environment_folder(toolchain: Toolchain) -> Path:
    return cache_root() / "environments" / f"{toolchain.name}-{toolchain.version}"


def is_ready(toolchain: Toolchain) -> bool:
    """bin/python is a link, which dangles once the Python it was made from is uninstalled."""
    prefix = environment_folder(toolchain)
    return (prefix / READY).is_file() and (prefix / "bin/python").exists()


def ensure_environment(toolchain: Toolchain) -> Path:
    if toolchain.sdk_image:
        raise UserError("`sdk.image` needs Docker or Podman. Start one, or name the SDK's wheel with `sdk.wheel`.")
    prefix = environment_folder(toolchain)
    if not is_ready(toolchain):
        with locked(prefix.with_name(f"{prefix.name}.lock"), f"making the {toolchain.name} environment"):
            if not is_ready(toolchain):
                _create(toolchain, prefix)
    return prefix


def install_locked(requirements: Path, prefix: Path) -> None:
    run_with_progress(
        [
            *(find_uv_bin(), "pip", "install", "--python", prefix / "bin/python", "--compile-bytecode"),
            # uv splits a path at its spaces, so the file is named from its own folder.
            *("--require-hashes", "--no-deps", "--only-binary=:all:", "--requirement", requirements.name),
        ],
        "installing the locked packages",
        f"{INDEX_ADVICE}\n{PLATFORM_ADVICE}",
        cwd=requirements.parent,
    )


def _create(toolchain: Toolchain, prefix: Path) -> None:
    # Most stages find their environment ready, and need neither.
    from edgekiln.toolchain import conda, sdk

    toolchain.check_unchanged()
    sdk.check(toolchain)
    started = time.monotonic()
    say(f"Making the {toolchain.name} toolchain in {prefix}. This happens once.")
    remove(prefix)
    if toolchain.uses_conda:
        conda.create(toolchain, prefix)
    else:
        _create_virtual_environment(toolchain.python_version, prefix)
    if toolchain.sdk is not None:
        sdk.install(toolchain, prefix)
    else:
        install_locked(toolchain.folder / "requirements.txt", prefix)
    (prefix / READY).touch()
    say(f"Made the {toolchain.name} toolchain in {time.monotonic() - started:.0f} s.")


def _create_virtual_environment(pinned: str, prefix: Path) -> None:
    """Takes an installed Python of either base's version before it lets uv download one."""
    installed = ["--no-python-downloads"]
    for version, options in ((pinned, installed), (DEBIAN_PYTHON, installed), (pinned, [])):
        answer = capture(
            [find_uv_bin(), "venv", "--no-project", *options, "--python", version, prefix], cwd=prefix.parent
        )
        if answer.returncode == 0:
            return
    raise UserError(f"the local runtime needs Python {pinned}. Install it, or use Docker. ({last_line(answer.stderr)})")
