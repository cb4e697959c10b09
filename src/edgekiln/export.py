"""Makes a target's export in scratch, with the project's own code and toolchains, and puts it into the user's folder.

There, only the files of an earlier export are replaced or deleted, and only if they are as that export left them.
"""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from edgekiln.errors import UserError
from edgekiln.files import remove_empty_folders, sha256, write_whole
from edgekiln.review.gather import Review, full_review, only
from edgekiln.run.configure import read_config
from edgekiln.run.job import Job, Step
from edgekiln.run.scratch import stage_scratch
from edgekiln.run.step import run_step
from edgekiln.toolchain import sdk

STAGE = "export-folder"
RECORD = "exported-files.sha256"
# A build replaces these whole, or hashes all that is in them.
PIPELINE_FOLDERS = (
    *("artifacts", "data", "docker", "metrics", "plots", "report", "stages", ".edgekiln"),
    *("build/config", "build/exports", "build/models", "build/results"),
)


@dataclass(frozen=True)
class Export:
    job: Job
    scratch: Path

    @property
    def folder(self) -> Path:
        return self.scratch / "out" / self.job.outputs[0]

    def run(self, step: Step) -> None:
        run_step(self.job.label, step.module, step.toolchain, self.scratch)


def current_review(project: Path, names: Sequence[str], against: str | None = None) -> Review:
    """An export promises the recorded scores, so those must be of today's artifact, settings and code."""
    review = only(full_review(project, against), names)
    for notice in review["notices"]:
        if notice["kind"] in ("unbuilt", "stale"):
            raise UserError(f"{notice['target']}: {notice['message']}")
    return review


@contextmanager
def made_export(
    project: Path, name: str, review: Review, *, forced: bool, with_float: bool, with_holdout: bool = False
) -> Iterator[Export]:
    """With the holdout, the job's last step scores a device's outputs, and it is left to the caller."""
    request: dict[str, Any] = {"name": name, "with_float": with_float, "with_holdout": with_holdout}
    request |= {"verdict": review["targets"][name], "forced": forced}
    job = read_config(project, export=request).jobs[f"{STAGE}@{name}"]
    if missing := [path for path in job.record["inputs"] if not (project / path).exists()]:
        raise UserError(f"{missing[0]} is missing. Run `dvc pull` to fetch it, or `dvc repro` to build it.")
    for step in job.steps:
        sdk.check(step.toolchain)
    with stage_scratch(project, job.label, job.record) as scratch:
        export = Export(job, scratch)
        for step in job.steps[:-1] if with_holdout else job.steps:
            export.run(step)
        yield export


def check_destination(project: Path, folder: Path) -> None:
    place = Path(os.path.realpath(folder))
    if place == project.resolve() or any(place.is_relative_to((project / name).resolve()) for name in PIPELINE_FOLDERS):
        raise UserError(f"{folder} belongs to the project's pipeline. Name a folder of its own for the export.")
    if taken := [path for path in (folder, *folder.parents) if os.path.lexists(path) and not path.is_dir()]:
        what = "a link that leads to no folder" if taken[0].is_symlink() else "not a folder"
        raise UserError(f"{taken[0]} is {what}. Name a folder for the export.")


def place(export: Path, folder: Path) -> None:
    existing = _nearest_existing(folder)
    try:
        _place(export, folder)
    except OSError as error:
        # The folder is the user's to name, and may lie on any kind of disk, so no failure there is a bug.
        remove_empty_folders(_nearest_existing(folder), below=existing)
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "its disk is full. Free some space there" if is_full else f"{error.strerror}. Put that right"
        raise UserError(f"cannot write the export to {folder}: {cause}, or name another folder.") from None


def _nearest_existing(folder: Path) -> Path:
    return next(filter(os.path.lexists, (folder.absolute(), *folder.absolute().parents)))


def _place(export: Path, folder: Path) -> None:
    new, old = _recorded(export), _recorded(folder)
    names = {name for name, _ in new}
    earlier = {name for name, _ in old}
    if taken := sorted({path for name in names | earlier if (path := _obstacle(folder, name, old))}):
        shown = ", ".join(map(str, taken[:5])) + (f" and {len(taken) - 5} more" if len(taken) > 5 else "")
        raise UserError(
            f"the export would replace {shown}, which no export wrote, or which was edited since. Nothing was changed. "
            "Move that away, or name another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as near:
        ready = Path(near)
        for name in (*names, RECORD):
            (ready / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(export / name, ready / name)
        # If this is cut off, the next export knows the files of both as its own.
        write_whole(folder / RECORD, "".join(f"{digest}  {name}\n" for name, digest in sorted(old | new)).encode())
        for name in earlier - names:
            (folder / name).unlink(missing_ok=True)
            remove_empty_folders((folder / name).parent, below=folder)
        for name in (*names, RECORD):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (ready / name).replace(folder / name)


def _recorded(folder: Path) -> set[tuple[str, str]]:
    """Each file's path and hash."""
    record = folder / RECORD
    if not os.path.lexists(record):
        return set()
    lines = record.read_text(encoding="utf-8", errors="replace").splitlines() if record.is_file() else [""]
    found = [re.fullmatch(r"([0-9a-f]{64})  ([^/\0][^\0]*)", line) for line in lines]
    entries = {(each[2], each[1]) for each in found if each and ".." not in PurePosixPath(each[2]).parts}
    if not lines or len(entries) < len(set(lines)):
        raise UserError(f"{record} is not the list that an export writes. Move it away, or name another folder.")
    return entries


def _obstacle(folder: Path, name: str, old: set[tuple[str, str]]) -> Path | None:
    """What of the user's lies at this path, or on the way to it."""
    for parent in reversed(PurePosixPath(name).parents[:-1]):
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            return folder / parent
    path = folder / name
    is_ours = path.is_file() and not path.is_symlink() and (name, sha256(path)) in old
    return path if os.path.lexists(path) and not is_ours else None
