"""Finds a project's pipeline code: in stages/, or else packed in one file, which is unpacked into the user's cache."""

import zipfile
import zlib
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.files import cache_folder, locked, remove, sha256

ARCHIVE = ".edgekiln/pipeline.zip"
PARTS = ("dvc.yaml", "stages", "docker")


def has_own_code(project: Path) -> bool:
    """A stages/ that holds only leftovers, such as __pycache__, does not count."""
    return (project / "stages/__init__.py").is_file()


def is_packed(project: Path) -> bool:
    return (project / ARCHIVE).is_file() and not has_own_code(project)


def code_root(project: Path) -> Path:
    """The folder that holds the project's `stages` package, as real files."""
    if not (project / ARCHIVE).is_file():
        return project
    if not has_own_code(project):
        return _unpacked(project)
    if ARCHIVE in (project / "dvc.yaml").read_text(encoding="utf-8", errors="replace"):
        raise UserError(
            f"this project has a stages/ folder, but dvc.yaml still depends on {ARCHIVE}, so DVC would miss edits to "
            "the code. Run `edgekiln eject` to use the folder, or remove it."
        )
    return project


def read_archive(project: Path, name: str) -> dict[str, bytes]:
    """The pipeline's files in the archive `name`, by their paths in a project."""
    try:
        with zipfile.ZipFile(project / name) as archive:
            return {path: archive.read(path) for path in archive.namelist() if _belongs_to_pipeline(path)}
    except (zipfile.BadZipFile, zlib.error):
        raise UserError(f"{name} is damaged. Restore it with `git checkout -- {name}`.") from None


def _belongs_to_pipeline(path: str) -> bool:
    parts = path.split("/")
    return parts[0] in PARTS and not {"", ".."}.intersection(parts)


def _unpacked(project: Path) -> Path:
    """The copy is compared with the archive at each use, since DVC would not notice a change to it."""
    root = cache_folder("pipelines") / sha256(project / ARCHIVE)[:32]
    code = {path: content for path, content in read_archive(project, ARCHIVE).items() if path.startswith("stages/")}
    if _changed_files(root, code):
        with locked(root.with_suffix(".lock"), "unpacking the pipeline"):
            for path in _changed_files(root, code):
                remove(root / path)
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_bytes(code[path])
                (root / path).chmod(0o444)
    return root


def _changed_files(root: Path, code: dict[str, bytes]) -> list[str]:
    def is_intact(path: str) -> bool:
        try:
            return (root / path).read_bytes() == code[path]
        except OSError:
            return False

    return [path for path in code if not is_intact(path)]
