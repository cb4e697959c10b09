"""Finds the project that a command is meant for."""

import hashlib
from contextlib import AbstractContextManager
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.files import cache_folder, locked
from edgekiln.packed import ARCHIVE


def is_project(folder: Path) -> bool:
    return (folder / "dvc.yaml").is_file() and ((folder / "stages/config").is_dir() or (folder / ARCHIVE).is_file())


def enclosing_project() -> Path | None:
    """From the working directory up. Never DVC_ROOT: under `dvc exp run --temp` that is the parent repository."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if is_project(folder)), None)


def changing(project: Path) -> AbstractContextManager[None]:
    """One command at a time rewrites a project. The lock lies outside it, since `init` has no folder yet."""
    name = hashlib.sha256(bytes(project.resolve())).hexdigest()[:32]
    return locked(cache_folder("projects") / f"{name}.lock", "changing this project")


def find_project() -> Path:
    project = enclosing_project()
    if project is None:
        raise UserError(f"{Path.cwd()} is not in an edgekiln project. Go to one, or start one with `edgekiln init`.")
    return project
