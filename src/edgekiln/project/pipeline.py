"""The pipeline as a set of files, and the two forms that it takes in a project: packed, or with stages/ unpacked."""

import io
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from packaging.version import InvalidVersion, Version

from edgekiln import bundled
from edgekiln.errors import UserError
from edgekiln.files import content_of, remove, write_files
from edgekiln.packed import (
    ARCHIVE,
    ORIGINALS,
    has_own_code,
    is_packed,
    originals_archive,
    pipeline_version,
    read_archive,
)
from edgekiln.project import dvc_yaml
from edgekiln.run.step import ask_pipeline

Files = dict[str, bytes]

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


def users_settings(project: Path) -> Files:
    """All that `configure` reads besides the pipeline."""
    return {name: text for name in ("params.yaml", ".dvcignore") if (text := content_of(project / name))}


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
    return {SCHEMA: ask_pipeline(bundled.pipeline_root(), "stages.tools.schema").encode()}


def read_originals(project: Path) -> Files:
    """Empty in a project that `init` did not make."""
    name = originals_archive(project)
    return read_archive(project, name) if (project / name).is_file() else {}


def refuse_downgrade(project: Path) -> None:
    """A teammate's older edgekiln must not replace the pipeline with an older one."""
    theirs, installed = pipeline_version(project), version("edgekiln")
    with suppress(InvalidVersion):
        if Version(theirs) > Version(installed):
            raise UserError(f"the pipeline comes from edgekiln {theirs}, and this is {installed}. Install that one.")


def remove_files(root: Path, paths: Iterable[str]) -> None:
    """Also removes the folders that this leaves with nothing but Python's cache."""
    for path in paths:
        (root / path).unlink(missing_ok=True)
        for folder in (root / parent for parent in Path(path).parents[:-1]):
            with suppress(OSError):
                if {entry.name for entry in folder.iterdir()} <= {"__pycache__", ".DS_Store"}:
                    remove(folder)


def eject(project: Path) -> int:
    """Gives the number of files in stages/. Each step can be repeated, so an interrupted run is finished by another."""
    archived = read_archive(project, ARCHIVE)
    code, templates = code_of(archived), dvc_yaml.packed_templates(archived)
    stages_text = dvc_yaml.for_own_code((project / "dvc.yaml").read_bytes(), templates)
    code |= {path: (project / copy).read_bytes() for path, copy in templates.items() if (project / copy).is_file()}
    present = [path for path in code if (project / path).exists()]
    in_the_way = [
        path for path in present if not (project / path).is_file() or (project / path).read_bytes() != code[path]
    ]
    if (project / "stages").is_file() or (in_the_way and not has_own_code(project)):
        raise UserError(f"{next(iter(in_the_way), 'stages')} is in the way, and nothing is overwritten. Move it first.")

    missing = {path: content for path, content in code.items() if path not in present}
    write_files(project, missing | {"dvc.yaml": stages_text})
    remove_files(project, templates.values())
    (project / ARCHIVE).replace(project / ORIGINALS)
    return len(code)
