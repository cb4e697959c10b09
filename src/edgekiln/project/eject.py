"""Unpacks a project's pipeline code into stages/."""

from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.packed import ARCHIVE, has_own_code, read_archive
from edgekiln.project import dvc_yaml, pipeline


def eject(project: Path) -> int:
    """Gives the number of files in stages/. Each step can be repeated, so an interrupted run is finished by another."""
    archived = read_archive(project, ARCHIVE)
    code, templates = pipeline.code_of(archived), dvc_yaml.packed_templates(archived)
    stages_text = dvc_yaml.for_own_code((project / "dvc.yaml").read_bytes(), templates)
    code |= {path: (project / copy).read_bytes() for path, copy in templates.items() if (project / copy).is_file()}
    present = [path for path in code if (project / path).exists()]
    in_the_way = [
        path for path in present if not (project / path).is_file() or (project / path).read_bytes() != code[path]
    ]
    if (project / "stages").is_file() or (in_the_way and not has_own_code(project)):
        raise UserError(f"{next(iter(in_the_way), 'stages')} is in the way, and nothing is overwritten. Move it first.")

    missing = {path: content for path, content in code.items() if path not in present}
    pipeline.write_files(project, missing | {"dvc.yaml": stages_text})
    pipeline.remove_files(project, templates.values())
    (project / ARCHIVE).replace(project / pipeline.ORIGINALS)
    return len(code)
