"""Finds a project's pipeline code, and tells whether this host can run it.

The code is in stages/, or else packed in one file, which is unpacked into the user's cache.
"""

import re
import zipfile
import zlib
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.files import cache_folder, content_of, locked, remove, sha256

PROTOCOL = 3
"""Versions all that passes between the host and a pipeline, which states its own in stages/__init__.py."""
ARCHIVE = ".edgekiln/pipeline.zip"
# The pipeline as edgekiln gave it, which `upgrade` merges against. In a packed project, ARCHIVE serves for this too.
ORIGINALS = ".edgekiln/originals.zip"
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


def runnable_code(project: Path) -> Path:
    """As `code_root`, but raises UserError for a pipeline that this host cannot run."""
    root = code_root(project)
    stated = re.search(rb"^PROTOCOL = (\d+)", content_of(root / "stages/__init__.py") or b"", re.MULTILINE)
    if (protocol := int(stated[1]) if stated else 0) == PROTOCOL:
        return root
    release = pipeline_version(project)
    if protocol > PROTOCOL:
        wanted = f"edgekiln {release}" if release else "a newer one"
        raise UserError(f"this project's pipeline is newer than this edgekiln. Install {wanted}.")
    # A project that `init` did not make has no archive to say it.
    release = release or ("0.2.0" if (root / "stages/lib").is_dir() else "0.1.0")
    corrupting = (
        " The default INT8 recipe of that version can save a corrupt model, so export again whatever you have shipped."
    )
    raise UserError(
        f"this project's pipeline is from edgekiln {release}, and this edgekiln cannot run it. Run `edgekiln upgrade`, "
        f"then `dvc repro`. To rebuild this commit as it was, install edgekiln {release}."
        + corrupting
        * release.startswith("0.2.")
    )


def originals_archive(project: Path) -> str:
    return ARCHIVE if (project / ARCHIVE).is_file() else ORIGINALS


def pipeline_version(project: Path) -> str:
    """The edgekiln that the project was started or last upgraded with. Empty if that is not recorded."""
    try:
        with zipfile.ZipFile(project / originals_archive(project)) as archive:
            return archive.comment.decode(errors="replace")
    except (FileNotFoundError, zipfile.BadZipFile):
        return ""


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
