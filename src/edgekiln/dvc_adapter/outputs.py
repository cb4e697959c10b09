"""Tells a stage's own files from those that the user has saved among them."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from edgekiln.dvc_adapter.repository import Recorded, Repository, Stage, files_of, recorded_by
from edgekiln.files import overlap, replacing, write_whole
from edgekiln.programs import git_file
from edgekiln.records import md5
from edgekiln.run import written
from edgekiln.run.claims import claimed_outputs, set_aside


def clear_outputs_of(repository: Repository, stage: Stage) -> None:
    """Sets aside the user's files in one stage's output folders."""
    _clear(repository, _outputs(repository, [stage]))


def clear_all_outputs(repository: Repository) -> None:
    """Those of a removed target too, since DVC restores it from the run cache as soon as it is put back."""
    in_use = repository.tracked_paths()
    removed = (
        folder
        for folder in written.listed(repository.project)
        if not any(overlap(repository.project / folder, path) for path in in_use)
    )
    _clear(repository, dict.fromkeys(removed) | _outputs(repository, repository.project_stages()))


def put_back(stage: Stage) -> None:
    """Writes each missing output as dvc.lock records it, from DVC's cache or else from git.

    It takes none of DVC's locks, which the `dvc repro` that has started this process holds.
    """
    cache = stage.in_dvc.repo.cache.local
    for file in recorded_by(stage):
        if file.is_listing or os.path.lexists(file.path):
            continue
        if (cached := Path(cache.oid_to_path(file.oid))).is_file():
            with replacing(file.path) as partial:
                shutil.copyfile(cached, partial)
        elif (kept := git_file(stage.folder, "", os.path.relpath(file.path, stage.folder))) and md5(kept) == file.md5:
            write_whole(file.path, kept)


def _outputs(repository: Repository, stages: Iterable[Stage]) -> dict[str, str | None]:
    """Each path, with its hash in dvc.lock."""
    ours = (stage.in_dvc for stage in stages if stage.arguments and stage.folder == repository.project)
    return {out.def_path: out.hash_info.value for stage in ours for out in stage.outs if not out.persist}


def _clear(repository: Repository, outputs: dict[str, str | None]) -> None:
    project, found = repository.project, {}
    present = {folder: names for folder in outputs if (names := written.files_in(project / folder))}
    known = written.listed(project) if present else {}
    for folder, names in present.items():
        if not (unknown := names - known.get(folder, set())):
            continue
        # `configure` refuses a target whose folder is not edgekiln's yet.
        if outputs[folder] or folder in known or folder in claimed_outputs(project):
            foreign = unknown - _recorded_names(repository, project / folder, outputs[folder])
            set_aside(project, folder, foreign)
            found[folder] = names - foreign
    if found:
        written.note(project, found)


def _recorded_names(repository: Repository, folder: Path, locked: str | None) -> set[str]:
    """A folder that is not as dvc.lock has it may be that of another commit, which the cache then knows."""
    repo = repository.in_dvc
    try:
        now = repository.hash_of(folder)
    except OSError:
        # A link that leads nowhere.
        now = None
    if now and (now == locked or repo.cache.local.exists(now)):
        paths = repository.files_under(folder)
    else:
        paths = [file.path for file in (files_of(repo, Recorded(folder, locked)) if locked else None) or ()]
    return {os.path.relpath(path, folder) for path in paths}
