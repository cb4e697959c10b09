"""What a toolchain is: a folder under docker/, named by the hash of its content."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgekiln import files
from edgekiln.errors import UserError, did_you_mean
from edgekiln.ignore import visible_files

MANIFEST = "toolchain.toml"
# Debian 12's Python, which a toolchain runs on where its own base image cannot be pulled.
DEBIAN_PYTHON = "3.11"


@dataclass(frozen=True)
class LicensedSdk:
    """An SDK that each user downloads from its maker, as a wheel or as a ready-made image."""

    title: str
    distribution: str
    wheel: str
    """The wheel's file name, with `{version}` in it."""
    versions: str
    """The versions that this toolchain is for, as a requirement's specifier."""
    series: str
    """The same versions as messages give them, such as `3.x`."""
    example_version: str
    hardware: str
    artifact: str
    download: str
    constraints: list[str] = field(default_factory=list)
    """Applied when the wheel's dependencies are locked."""
    image_title: str = "image"
    image_prefix: str = "/opt/env"

    def wheel_name(self, version: object) -> str:
        return self.wheel.replace("{version}", str(version))

    @property
    def example_wheel(self) -> str:
        return self.wheel_name(self.example_version)


@dataclass(frozen=True)
class Manifest:
    """docker/NAME/toolchain.toml: what the host must know about a toolchain. Most toolchains need none."""

    prefix: str = "/opt/env"
    """Where the image has its Python environment."""
    alternative: str = ""
    """What to do where this toolchain cannot be made, as the end of a sentence."""
    sdk: LicensedSdk | None = None


def read_manifest(folder: Path) -> Manifest:
    if not (file := folder / MANIFEST).is_file():
        return Manifest()
    import tomllib

    try:
        keys = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        sdk = LicensedSdk(**keys.pop("sdk")) if "sdk" in keys else None
        return Manifest(**keys, sdk=sdk)
    except (ValueError, TypeError) as error:
        reason = str(error).rpartition("__init__() ")[2].replace("keyword argument", "key")
        reason = reason.replace("positional argument", "key")
        raise UserError(f"docker/{folder.name}/{MANIFEST} cannot be read: {reason}. Restore it from git.") from None


def licensed_sdks(project: Path) -> dict[str, LicensedSdk]:
    """Gives each licensed SDK by the name of its toolchain."""
    return {name: sdk for name in toolchain_names(project) if (sdk := read_manifest(project / "docker" / name).sdk)}


@dataclass(frozen=True)
class Toolchain:
    """`sdk` is the target's setting of that name, for a toolchain that is built around a licensed SDK."""

    project: Path
    name: str
    sha256: str
    sdk: dict[str, Any] | None = None
    gpu: bool = False

    @classmethod
    def of_step(cls, project: Path, entry: dict[str, Any]) -> "Toolchain":
        sdk = (entry["sdk"] or {}) if "sdk" in entry else None
        return cls(project, entry["name"], entry["sha256"], sdk, bool(entry.get("gpu")))

    @classmethod
    def named(cls, project: Path, name: str) -> "Toolchain":
        if name not in (known := toolchain_names(project)):
            raise UserError(f"there is no toolchain docker/{name}. {did_you_mean(name, known)}")
        return cls(project, name, folder_hash(project, name))

    @property
    def folder(self) -> Path:
        return self.project / "docker" / self.name

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.folder)

    @property
    def licensed_sdk(self) -> LicensedSdk:
        if (sdk := self.manifest.sdk) is None:
            raise UserError(f"docker/{self.name}/{MANIFEST} does not describe an SDK. `edgekiln upgrade` restores it.")
        return sdk

    @property
    def prefix(self) -> str:
        """Where the image has its Python environment."""
        return self.licensed_sdk.image_prefix if self.sdk_image else self.manifest.prefix

    @property
    def sdk_image(self) -> str | None:
        """The SDK maker's own image, if the step runs there and not in an image of ours."""
        return (self.sdk or {}).get("image")

    @property
    def is_licensed(self) -> bool:
        """Its image holds an SDK that is licensed to one user, so it is never shared."""
        return self.sdk is not None or self.manifest.sdk is not None

    @property
    def version(self) -> str:
        sdk_sha256 = (self.sdk or {}).get("sha256")
        return self.sha256[:16] + (f"-{sdk_sha256[:12]}" if sdk_sha256 else "")

    @property
    def tag(self) -> str:
        return self.sdk_image or f"edgekiln-{self.name}:{self.version}"

    @property
    def uses_conda(self) -> bool:
        return (self.folder / "conda.lock").is_file()

    @property
    def base_image(self) -> str:
        dockerfile = self.folder / "Dockerfile"
        found = re.search(r"^ARG BASE=(\S+)", dockerfile.read_text(encoding="utf-8"), re.MULTILINE)
        if not found:
            raise UserError(f"docker/{self.name}/Dockerfile must name its base image in a line `ARG BASE=IMAGE`.")
        return found[1].strip("\"'")

    @property
    def python_version(self) -> str:
        found = re.search(r"python:(\d+\.\d+)", self.base_image)
        return found[1] if found else DEBIAN_PYTHON

    @property
    def system_packages(self) -> list[str]:
        file = self.folder / "system.txt"
        text = file.read_text(encoding="utf-8-sig") if file.is_file() else ""
        packages = sorted({word for line in text.splitlines() for word in line.partition("#")[0].split()})
        for package in packages:
            if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]+", package):
                raise UserError(f"docker/{self.name}/system.txt: {package!r} is not the name of a Debian package.")
        return packages

    def check_unchanged(self) -> None:
        """Raises UserError if the folder has been edited, since its image would get the old hash as its tag."""
        if Toolchain.named(self.project, self.name).sha256 != self.sha256:
            raise UserError(f"docker/{self.name} has changed since `configure` ran. Run `dvc repro`.")


def toolchain_names(project: Path) -> list[str]:
    return sorted(dockerfile.parent.name for dockerfile in project.glob("docker/*/Dockerfile"))


def folder_hash(project: Path, name: str) -> str:
    """SHA-256 of the folder's listing as `sha256sum` prints it.

    Every project's dvc.lock depends on this value, so how it is computed can never change.
    """
    folder = project / "docker" / name
    lines = (
        f"{files.sha256(path)}  {path.relative_to(folder).as_posix()}\n" for path in visible_files(project, folder)
    )
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()
