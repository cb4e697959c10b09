"""The lines that a project needs in .gitignore, .dvcignore and .gitattributes."""

from pathlib import Path

from edgekiln import bundled
from edgekiln.toolchain.manifest import licensed_sdks

NAMES = (".gitignore", ".dvcignore", ".gitattributes")


def needed_lines(name: str) -> list[str]:
    """A licensed SDK's wheel is ignored by its name too, wherever the user has put it."""
    lines = bundled.template(name.removeprefix(".")).splitlines()
    if name != ".gitattributes":
        sdks = licensed_sdks(bundled.pipeline_root()).values()
        lines += sorted({f"{sdk.wheel.partition('-')[0]}*.whl" for sdk in sdks})
    return lines


def with_missing_lines(project: Path) -> dict[str, bytes]:
    """The new content of each of those files that lacks a line."""
    changed = {}
    for name in NAMES:
        old = (project / name).read_bytes() if (project / name).is_file() else b""
        present = {line.strip() for line in old.splitlines()}
        missing = [line for line in map(str.encode, needed_lines(name)) if line not in present]
        if any(not line.startswith(b"#") for line in missing):
            gap = b"\n" if old and not old.endswith(b"\n") else b""
            changed[name] = old + gap + b"".join(line + b"\n" for line in missing)
    return changed
