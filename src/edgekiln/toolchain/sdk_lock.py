"""Locks of an SDK's dependencies, made from its wheel's metadata: one for the Python of each base image."""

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
from edgekiln.programs import capture
from edgekiln.toolchain.spec import DEBIAN_PYTHON, LicensedSdk, Toolchain

PLATFORM_MARKERS = {
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
}
EXTRA_FILE = "extra.in"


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
