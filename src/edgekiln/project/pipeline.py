"""The pipeline that this edgekiln carries, and the record of what it has copied into a project."""

import io
import re
import sys
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version
from ruamel.yaml import YAML, YAMLError

from edgekiln.errors import UserError
from edgekiln.files import write_whole
from edgekiln.programs import capture

Files = dict[str, bytes]

PACKAGE = Path(__file__).parents[1]
PARTS = ("dvc.yaml", "stages", "docker")
# Unedited copies of the pipeline's files, which are the common ancestor when `upgrade` merges.
ORIGINALS = ".edgekiln/originals.zip"
SCHEMA = ".edgekiln/params.schema.json"


def pipeline_root() -> Path:
    """In an editable install, that is the checkout."""
    carried = PACKAGE / "pipeline"
    return carried if carried.is_dir() else PACKAGE.parents[1]


def template(name: str) -> str:
    return (PACKAGE / "templates" / name).read_text(encoding="utf-8")


def read_pipeline(root: Path) -> Files:
    paths = [root / "dvc.yaml", *(root / "stages").rglob("*"), *(root / "docker").rglob("*")]
    found = {path.relative_to(root): path for path in paths if path.is_file()}
    return {
        relative.as_posix(): found[relative].read_bytes()
        for relative in sorted(found)
        if "__pycache__" not in relative.parts and not relative.name.startswith((".DS_Store", "._"))
    }


def stage_definitions(dvc_yaml: bytes) -> dict[str, Any]:
    try:
        return dict(YAML(typ="safe").load(dvc_yaml)["stages"])
    except (YAMLError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"dvc.yaml cannot be read: {error}") from None


def is_our_command(command: object) -> bool:
    """As against that of a stage which the user has added to dvc.yaml."""
    return isinstance(command, str) and re.fullmatch(r"edgekiln run [\w-]+", command) is not None


def write_files(root: Path, files: Mapping[str, bytes]) -> None:
    for path, content in files.items():
        write_whole(root / path, content)


def records(pipeline: Files, root: Path) -> Files:
    """What a project keeps beside the pipeline: the originals, and the schema that the stages in `root` print."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as originals:
        originals.comment = version("edgekiln").encode()
        for path, content in pipeline.items():
            # A bare ZipInfo has a fixed date, so the same pipeline gives the same archive.
            originals.writestr(zipfile.ZipInfo(path), content, zipfile.ZIP_DEFLATED)
    schema = capture([sys.executable, "-B", "-m", "stages.tools.schema"], cwd=root)
    if schema.returncode:
        raise UserError(f"stages/config could not print its schema:\n{schema.stderr.rstrip()}")
    return {ORIGINALS: archive.getvalue(), SCHEMA: schema.stdout.encode()}


def read_originals(project: Path) -> Files:
    """Empty in a project that `init` did not make."""
    try:
        with zipfile.ZipFile(project / ORIGINALS) as originals:
            names = [
                name for name in originals.namelist() if name.split("/")[0] in PARTS and ".." not in name.split("/")
            ]
            return {name: originals.read(name) for name in names}
    except FileNotFoundError:
        return {}
    except zipfile.BadZipFile:
        raise UserError(f"{ORIGINALS} is damaged. Restore it with `git checkout -- {ORIGINALS}`.") from None


def refuse_downgrade(project: Path) -> None:
    """A teammate's older edgekiln must not take the pipeline back."""
    try:
        with zipfile.ZipFile(project / ORIGINALS) as originals:
            theirs = Version(originals.comment.decode(errors="replace"))
    except (FileNotFoundError, zipfile.BadZipFile, InvalidVersion):
        return
    if theirs > Version(installed := version("edgekiln")):
        raise UserError(f"the pipeline comes from edgekiln {theirs}, and this is {installed}. Install the newer one.")


def extended_rules(project: Path) -> Files:
    """The project's ignore and attribute files, where they lack a line that the pipeline needs."""
    changed = {}
    for name in (".gitignore", ".dvcignore", ".gitattributes"):
        old = (project / name).read_bytes() if (project / name).is_file() else b""
        present = {line.strip() for line in old.splitlines()}
        missing = [line for line in template(name[1:]).encode().splitlines() if line not in present]
        if any(not line.startswith(b"#") for line in missing):
            gap = b"\n" if old and not old.endswith(b"\n") else b""
            changed[name] = old + gap + b"".join(line + b"\n" for line in missing)
    return changed
