"""The wheel of a licensed SDK, as its own metadata describes it."""

import zipfile
import zlib
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from edgekiln.errors import UserError
from edgekiln.toolchain.manifest import LicensedSdk

PLATFORM_MARKERS = {
    "os_name": "posix",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
}


@dataclass(frozen=True)
class SdkWheel:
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
