"""Toolchains that hold a licensed SDK, which each user brings as a wheel: checking, locking and installing it."""

import platform
import tempfile
from pathlib import Path

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import link_or_copy, sha256, sha256_once
from edgekiln.programs import capture, run_with_progress
from edgekiln.toolchain.sdk_lock import SdkWheel, lock_files, locked_entries, unmet_requirements, write_locks
from edgekiln.toolchain.spec import LicensedSdk, Toolchain, licensed_sdks
from edgekiln.toolchain.wheels import download_wheels

FOLDER = "vendor"


def check(toolchain: Toolchain) -> None:
    """Raises UserError if the toolchain needs an SDK and cannot be built from what params.yaml names."""
    if toolchain.sdk is not None and not toolchain.sdk_image:
        _check_lock(toolchain, _checked_wheel(toolchain), toolchain.python_version)


def fill_context(toolchain: Toolchain, context: Path, python_version: str) -> None:
    """Adds sdk/ with the SDK's wheel, wheels/ with its dependencies, and their lock as locked.txt."""
    wheel = _checked_wheel(toolchain)
    _check_lock(toolchain, wheel, python_version)
    # pip goes by a wheel's file name, which a browser may have changed.
    link_or_copy(wheel.path, context / "sdk" / toolchain.licensed_sdk.wheel_name(wheel.version))

    entries = locked_entries(lock_files(toolchain)[python_version])
    (context / "locked.txt").write_text("".join(entries.values()))
    built_by_user = set()
    for path in (toolchain.project / FOLDER).glob("*.whl"):
        name = canonicalize_name(path.name.partition("-")[0])
        if name in entries and sha256(path) in entries[name]:
            link_or_copy(path, context / "wheels" / path.name)
            built_by_user.add(name)
    with tempfile.TemporaryDirectory() as scratch:
        published = Path(scratch, "requirements.txt")
        published.write_text("".join(entry for name, entry in entries.items() if name not in built_by_user))
        download_wheels(published, python_version, context / "wheels")


def install(toolchain: Toolchain, prefix: Path) -> None:
    """Fills an empty virtual environment, for the local runtime."""
    title = toolchain.licensed_sdk.title
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UserError(f"{title} runs only on Linux on x86-64. Use such a machine, or EDGEKILN_RUNTIME=docker.")
    python = prefix / "bin/python"
    version = capture([python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]).stdout.strip()
    command: list[str | Path] = [find_uv_bin(), "pip", "install", "--python", python, "--compile-bytecode"]
    # With a cache, uv would keep a second copy of the licensed files.
    command += ["--no-deps", "--no-index", "--no-cache"]
    with tempfile.TemporaryDirectory(dir=prefix) as name:
        context = Path(name)
        fill_context(toolchain, context, version)
        locked = ["--require-hashes", "--find-links=wheels", "--requirement=locked.txt"]
        run_with_progress([*command, *locked], "installing the locked packages", cwd=context)
        wheels = [f"sdk/{path.name}" for path in (context / "sdk").iterdir()]
        run_with_progress([*command, *wheels], f"installing {title}", cwd=context)


def lock(project: Path, path: Path) -> None:
    """Rewrites the locks of the toolchain that this wheel belongs to."""
    if not path.is_file():
        raise UserError(f"there is no file {path}. Name the SDK's wheel, which belongs under {FOLDER}/.")
    wheel, sdks = SdkWheel.read(path), licensed_sdks(project)
    name = next((name for name, sdk in sdks.items() if wheel.fits(sdk)), None)
    if name is None:
        examples = " or ".join(sdk.example_wheel for sdk in sdks.values())
        raise UserError(
            f"{path} is {wheel.name} {wheel.version}, and no toolchain under docker/ is built around that. "
            + (f"Name a wheel such as {examples}. " if sdks else "")
            + "If a toolchain's folder is missing, `edgekiln upgrade` restores it."
        )
    write_locks(wheel, Toolchain.named(project, name), project / FOLDER)

    absolute, folder = path.parent.resolve() / path.name, (project / FOLDER).resolve()
    in_place = absolute.is_relative_to(folder)
    setting = f"{FOLDER}/{absolute.relative_to(folder).as_posix() if in_place else path.name}"
    say(f"Locked docker/{name} for version {wheel.version} of {sdks[name].title}. Commit that folder.")
    say(f"{'Give' if in_place else f'Move the wheel to {setting}, and give'} each {sdks[name].hardware} target:")
    print(_setting(setting, sha256(path)))


def _checked_wheel(toolchain: Toolchain) -> SdkWheel:
    sdk, given = toolchain.licensed_sdk, toolchain.sdk or {}
    name, pinned = given.get("wheel"), given.get("sha256")
    or_pull = f"A {sdk.artifact} that a teammate has pushed needs no SDK: run `dvc pull`."
    if not name:
        raise UserError(
            f"this target has no `sdk`, so no {sdk.artifact} can be built. {_where_to_get(sdk)} Put it in {FOLDER}/, "
            f"run `edgekiln toolchain lock {FOLDER}/{sdk.example_wheel}`, and add the line that this prints to the "
            f"target in params.yaml. {or_pull}"
        )
    path = toolchain.project / name
    if not path.is_file():
        raise UserError(
            f"{name} is missing, so no {sdk.artifact} can be built. {_where_to_get(sdk)} Put it at that path. {or_pull}"
        )
    actual = sha256_once(path)
    if pinned and actual != pinned:
        raise UserError(
            f"{name} is not the wheel that params.yaml pins.\n  sdk.sha256: {pinned}\n  the file:   {actual}\n"
            "Download it again, or change `sdk.sha256` if this is the one you mean."
        )
    wheel = SdkWheel.read(path)
    if not wheel.is_of(sdk):
        raise UserError(f"{name} is {wheel.name}, not {sdk.title}. That wheel has a name like {sdk.example_wheel}.")
    if not wheel.fits(sdk):
        raise UserError(
            f"{name} is version {wheel.version}, which is not for this target's hardware. {_where_to_get(sdk)}"
        )
    if not pinned:
        raise UserError(f"{name} is not pinned by its hash. In params.yaml, give the target:\n{_setting(name, actual)}")
    return wheel


def _check_lock(toolchain: Toolchain, wheel: SdkWheel, python: str) -> None:
    locks, pinned = lock_files(toolchain), toolchain.python_version
    if python not in locks:
        raise UserError(f"docker/{toolchain.name} has locks for Python {' and '.join(locks)}, not {python}.")
    if not (missing := unmet_requirements(wheel, toolchain, python)):
        return
    advice = f"Run `edgekiln toolchain lock {(toolchain.sdk or {})['wheel']}`, then `dvc repro`."
    if python != pinned:
        advice += (
            f" If it finds no lock for this Python, use Python {pinned}: set EDGEKILN_BASE=registry, "
            f"or for the local runtime put python{pinned} on PATH."
        )
    if not locked_entries(locks[python]):
        raise UserError(
            f"docker/{toolchain.name} has no lock for Python {python} yet: only your wheel says which packages "
            f"version {wheel.version} of the SDK needs. {advice}"
        )
    raise UserError(
        f"docker/{toolchain.name}/{locks[python].name} is not a lock for version {wheel.version} of the SDK, "
        f"which needs {', '.join(missing[:4])}{' and more' if missing[4:] else ''}. {advice}"
    )


def _where_to_get(sdk: LicensedSdk) -> str:
    return (
        f"For {sdk.hardware} you need version {sdk.series} of {sdk.title}, such as {sdk.example_wheel}, "
        f"from {sdk.download}."
    )


def _setting(wheel: str, digest: str) -> str:
    return f'    sdk: {{wheel: "{wheel}", sha256: "{digest}"}}'
