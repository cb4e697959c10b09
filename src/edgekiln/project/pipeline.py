"""The pipeline as a set of files, and the two forms that it takes in a project: packed, or with stages/ unpacked."""

import io
import sys
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from packaging.version import InvalidVersion, Version

from edgekiln import bundled
from edgekiln.errors import UserError
from edgekiln.files import remove, write_whole
from edgekiln.packed import ARCHIVE, is_packed, read_archive
from edgekiln.programs import capture
from edgekiln.project import dvc_yaml

Files = dict[str, bytes]

# The pipeline as edgekiln gave it, which `upgrade` merges against. In a packed project, ARCHIVE serves for this too.
ORIGINALS = ".edgekiln/originals.zip"
SCHEMA = ".edgekiln/params.schema.json"


def read_pipeline(root: Path) -> Files:
    """dvc.yaml, stages/ and docker/. For a packed project, they are what it would have after `eject`."""
    folders = ("docker",) if is_packed(root) else ("stages", "docker")
    paths = [root / "dvc.yaml", *(path for folder in folders for path in (root / folder).rglob("*"))]
    found = {path.relative_to(root): path for path in paths if path.is_file()}
    files = {
        relative.as_posix(): path.read_bytes()
        for relative, path in found.items()
        if "__pycache__" not in relative.parts and not relative.name.startswith((".DS_Store", "._"))
    }
    if is_packed(root):
        archived = read_archive(root, ARCHIVE)
        files |= code_of(archived)
        files["dvc.yaml"] = dvc_yaml.for_own_code(files["dvc.yaml"], dvc_yaml.packed_templates(archived))
    return dict(sorted(files.items()))


def code_of(pipeline: Files) -> Files:
    return {path: content for path, content in pipeline.items() if path.startswith("stages/")}


def project_files(pipeline: Files, originals: Files, *, packed: bool) -> Files:
    """What a project holds for this pipeline. The archive comes last, and a packed project's code is in it alone."""
    if not packed:
        return pipeline | {ORIGINALS: archive(originals)}
    templates = dvc_yaml.packed_templates(originals)
    return {
        **{path: content for path, content in pipeline.items() if not path.startswith("stages/")},
        **{copy: originals[path] for path, copy in templates.items()},
        "dvc.yaml": dvc_yaml.for_packed_code(pipeline["dvc.yaml"], templates),
        ARCHIVE: archive(originals),
    }


def archive(pipeline: Files) -> bytes:
    """The same bytes for the same pipeline: dates are fixed, and nothing is compressed, since zlib's builds differ."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as files:
        files.comment = version("edgekiln").encode()
        for path in sorted(pipeline):
            files.writestr(zipfile.ZipInfo(path), pipeline[path])
    return content.getvalue()


def schema_file() -> Files:
    """The JSON Schema of params.yaml for the bundled pipeline, which editors read."""
    schema = capture([sys.executable, "-B", "-m", "stages.tools.schema"], cwd=bundled.pipeline_root())
    if schema.returncode:
        raise UserError(f"the pipeline could not print the schema of params.yaml:\n{schema.stderr.rstrip()}")
    return {SCHEMA: schema.stdout.encode()}


def read_originals(project: Path) -> Files:
    """Empty in a project that `init` did not make."""
    name = _archive_name(project)
    return read_archive(project, name) if (project / name).is_file() else {}


def refuse_downgrade(project: Path) -> None:
    """A teammate's older edgekiln must not replace the pipeline with an older one."""
    try:
        with zipfile.ZipFile(project / _archive_name(project)) as originals:
            theirs = Version(originals.comment.decode(errors="replace"))
    except (FileNotFoundError, zipfile.BadZipFile, InvalidVersion):
        return
    if theirs > Version(installed := version("edgekiln")):
        raise UserError(f"the pipeline comes from edgekiln {theirs}, and this is {installed}. Install the newer one.")


def write_files(root: Path, files: Mapping[str, bytes]) -> None:
    for path, content in files.items():
        write_whole(root / path, content)


def remove_files(root: Path, paths: Iterable[str]) -> None:
    """Also removes the folders that this leaves with nothing but Python's cache."""
    for path in paths:
        (root / path).unlink(missing_ok=True)
        for folder in (root / parent for parent in Path(path).parents[:-1]):
            with suppress(OSError):
                if {entry.name for entry in folder.iterdir()} <= {"__pycache__", ".DS_Store"}:
                    remove(folder)


def _archive_name(project: Path) -> str:
    return ARCHIVE if (project / ARCHIVE).is_file() else ORIGINALS
