"""Toolchains that hold a licensed SDK, which each user brings as a wheel: checking, locking and installing it.

The SDK's dependencies are locked from its wheel's metadata, once for the Python of each base image.
"""

import platform
import re
import shutil
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import link_or_copy, sha256, sha256_once
from edgekiln.programs import capture, run_with_progress
from edgekiln.toolchain.spec import DEBIAN_PYTHON, LicensedSdk, Toolchain, licensed_sdks
from edgekiln.toolchain.wheels import download_wheels

PLATFORM_MARKERS = {
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
}
EXTRA_FILE = "extra.in"
FOLDER = "vendor"


@dataclass(frozen=True)
class SdkWheel:
    """The wheel of a licensed SDK, as its own metadata describes it."""

    path: Path
    name: str
    version: Version
    requires_python: SpecifierSet
    requires: tuple[Requirement, ...]

    @classmethod
    def read(cls, path: Path) -> "SdkWheel":
        try:
            with zipfile.ZipFile(path) as archive:
                (name,) = (
                    name
                    for name in archive.namelist()
                    if name.partition(".dist-info")[2] == "/METADATA" and name.count("/") == 1
                )
                metadata = BytesHeaderParser().parsebytes(archive.read(name))
            return cls(
                path,
                metadata.get("Name", ""),
                Version(metadata.get("Version", "")),
                SpecifierSet(metadata.get("Requires-Python", "")),
                tuple(Requirement(line) for line in metadata.get_all("Requires-Dist", [])),
            )
        except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{path} cannot be read as a wheel ({error}). Download it again.") from None

    def is_of(self, sdk: LicensedSdk) -> bool:
        """Whether this is that SDK, in any version."""
        return canonicalize_name(self.name) == canonicalize_name(sdk.distribution)

    def fits(self, sdk: LicensedSdk) -> bool:
        return self.is_of(sdk) and SpecifierSet(sdk.versions).contains(self.version.base_version)

    def requirements(self, python: str) -> list[Requirement]:
        """What the SDK needs under this Python on linux/amd64, whatever the host is."""
        target = {**PLATFORM_MARKERS, "python_version": python, "python_full_version": f"{python}.99", "extra": ""}
        needed = [Requirement(str(line)) for line in self.requires if not line.marker or line.marker.evaluate(target)]
        for requirement in needed:
            requirement.marker = None
        return sorted(needed, key=lambda requirement: canonicalize_name(requirement.name))


def lock_files(toolchain: Toolchain) -> dict[str, Path]:
    """Gives the lock for each Python version: first that of the pinned base image, then Debian's."""
    files = {toolchain.python_version: toolchain.folder / "requirements.txt"}
    files.setdefault(DEBIAN_PYTHON, toolchain.folder / f"requirements-{DEBIAN_PYTHON}.txt")
    return files


def locked_entries(lock: Path) -> dict[str, str]:
    """Each package's lines, hashes included, by its name."""
    text = lock.read_text(encoding="utf-8-sig") if lock.is_file() else ""
    entries = re.finditer(r"^([\w.-]+)==.*\n?(?:[ \t]+--hash.*\n?)*", text, flags=re.MULTILINE)
    return {canonicalize_name(entry[1]): entry[0].rstrip() + "\n" for entry in entries}


def unmet_requirements(wheel: SdkWheel, toolchain: Toolchain, python: str) -> list[str]:
    """The wheel's requirements that the lock does not satisfy."""
    entries = locked_entries(lock_files(toolchain)[python])
    versions = {name: entry.partition("==")[2].split()[0] for name, entry in entries.items()}

    def is_met(requirement: Requirement) -> bool:
        version = versions.get(canonicalize_name(requirement.name))
        accepted = (requirement.specifier, _substitute(requirement, python))
        return version is not None and any(
            allowed is not None and allowed.contains(version, prereleases=True) for allowed in accepted
        )

    return [str(requirement) for requirement in wheel.requirements(python) if not is_met(requirement)]


def write_locks(wheel: SdkWheel, toolchain: Toolchain, own_wheels: Path) -> None:
    """Keeps the versions already locked where the wheel allows them. A failure leaves the folder as it was."""
    locks, pinned = lock_files(toolchain), toolchain.python_version
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "constraints.in").write_text("".join(f"{line}\n" for line in toolchain.licensed_sdk.constraints))
        (scratch / "own").symlink_to(own_wheels.resolve() if own_wheels.is_dir() else scratch)
        extra = toolchain.folder / EXTRA_FILE
        (scratch / EXTRA_FILE).write_text(extra.read_text(encoding="utf-8-sig") if extra.is_file() else "")

        for python, lock in locks.items():
            if start := next((file for file in (lock, scratch / locks[pinned].name) if file.is_file()), None):
                shutil.copyfile(start, scratch / lock.name)
            try:
                _resolve(wheel, python, scratch / lock.name)
            except UserError as error:
                if python == pinned:
                    raise
                say(f"warning: {error}\nSo this toolchain cannot be built on the Debian base, only on the registry's.")
                (scratch / lock.name).write_text("")
        for lock in locks.values():
            shutil.copyfile(scratch / lock.name, lock)
    listed = "".join(f"{requirement}\n" for requirement in wheel.requirements(pinned))
    header = f"# What version {wheel.version} of the SDK requires. Packages of your own go in {EXTRA_FILE}.\n"
    (toolchain.folder / "requirements.in").write_text(header + listed)


def _resolve(wheel: SdkWheel, python: str, lock: Path) -> None:
    """Takes wheels only, since an image is built with no network and no C compiler."""
    if not wheel.requires_python.contains(f"{python}.99"):
        raise UserError(f"{wheel.path.name} needs Python {wheel.requires_python}, not {python}.")
    say(f"  resolving for Python {python}")
    requirements = wheel.requirements(python)
    command = [
        *(find_uv_bin(), "pip", "compile", "wheel.in", EXTRA_FILE, "--constraint=constraints.in", "--find-links=own"),
        *(f"--python-version={python}", "--python-platform=x86_64-manylinux_2_36", "--only-binary=:all:"),
        *("--generate-hashes", "--no-header", "--no-annotate", "--quiet", f"--output-file={lock.name}"),
    ]
    substituted = set()
    while True:
        (lock.parent / "wheel.in").write_text("".join(f"{requirement}\n" for requirement in requirements))
        answer = capture(command, cwd=lock.parent)
        if answer.returncode == 0:
            return
        found = re.search(r"Wheels\s+are\s+required\s+for\s+`([\w.-]+)`", answer.stderr)
        name = found[1] if found else None
        pin = next((line for line in requirements if canonicalize_name(line.name) == name), None)
        if pin is None or name in substituted or (later := _substitute(pin, python)) is None:
            raise UserError(_failure(python, name, answer.stderr))
        say(f"  {pin} has no wheel for Python {python}, so that lock takes the next version: {later}")
        pin.specifier = later
        substituted.add(name)


def _substitute(requirement: Requirement, python: str) -> SpecifierSet | None:
    """For Debian's Python only: a pinned version that has no wheel for it may be replaced by the next minor one."""
    pins = [specifier.version for specifier in requirement.specifier if specifier.operator == "=="]
    if python != DEBIAN_PYTHON or len(pins) != 1 or pins[0].endswith("*"):
        return None
    version = Version(pins[0])
    return SpecifierSet(f">{version},<{version.major}.{version.minor + 2}")


def _failure(python: str, source_only: str | None, output: str) -> str:
    advice = "Check the network. uv uses its own settings for a mirror or a proxy."
    if source_only:
        advice = (
            f"Build {source_only} once, under Python {python} on Debian 12 or Ubuntu 22.04, with "
            f"`pip wheel --no-deps --wheel-dir vendor {source_only}==VERSION`. Then lock again: vendor/ is searched."
        )
    return f"the SDK's dependencies cannot be locked for Python {python}:\n{output.strip()}\n{advice}"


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
