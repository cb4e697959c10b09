"""docker/NAME/toolchain.toml: what the host must know about a toolchain. Most toolchains need none."""

from dataclasses import dataclass, field
from pathlib import Path

from edgekiln import released
from edgekiln.errors import UserError

FILE = "toolchain.toml"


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
    prefix: str = "/opt/env"
    """Where the image has its Python environment."""
    alternative: str = ""
    """What to do where this toolchain cannot be made, as the end of a sentence."""
    sdk: LicensedSdk | None = None


def read_manifest(folder: Path) -> Manifest:
    file = folder / FILE if (folder / FILE).is_file() else released.toolchain_manifest(folder.name)
    if file is None:
        return Manifest()
    import tomllib

    try:
        keys = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        sdk = LicensedSdk(**keys.pop("sdk")) if "sdk" in keys else None
        return Manifest(**keys, sdk=sdk)
    except (ValueError, TypeError) as error:
        reason = str(error).rpartition("__init__() ")[2].replace("keyword argument", "key")
        reason = reason.replace("positional argument", "key")
        raise UserError(f"docker/{folder.name}/{FILE} cannot be read: {reason}. Restore it from git.") from None


def licensed_sdks(project: Path) -> dict[str, LicensedSdk]:
    """Gives each licensed SDK by the name of its toolchain."""
    folders = sorted(dockerfile.parent for dockerfile in project.glob("docker/*/Dockerfile"))
    return {folder.name: sdk for folder in folders if (sdk := read_manifest(folder).sdk)}
