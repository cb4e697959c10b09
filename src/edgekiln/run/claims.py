"""Keeps a build from deleting the user's own files, since DVC deletes whatever is at a stage's output paths.

`configure` runs before the other stages, so it checks each path that is new to the project, and records it as
edgekiln's. A file that the user saves there later is set aside.
"""

import os
import re
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import SCRATCH_ROOT, remove_empty_folders, write_whole
from edgekiln.programs import capture
from edgekiln.records import read_lock
from edgekiln.run.job import CONFIG

CLAIMS = SCRATCH_ROOT / "outputs.txt"
SET_ASIDE = "set-aside"


def claim_outputs(project: Path, outputs: Iterable[str]) -> None:
    """Raises UserError if one of these paths holds something that edgekiln has no record of writing."""
    claimed, lock = claimed_outputs(project), project / "dvc.lock"
    new = set(outputs) - claimed
    # With neither record, as after deleting a damaged dvc.lock, edgekiln's earlier outputs cannot be told from others.
    text = lock.read_text(encoding="utf-8", errors="replace") if lock.is_file() else ""
    if (present := occupied(project, new)) and (claimed or CONFIG in text):
        recorded = set(re.findall(r"path:\s+(\S+)", text))
        # An earlier pipeline may have had the whole folder as its output.
        whole = {path for entry in read_lock(text.encode()).values() for path in entry.outputs}
        unknown = (path for path in present if path not in recorded and path.rpartition("/")[0] not in whole)
        if taken := [path for path in unknown if not _is_safe_in_git(project, path)]:
            raise UserError(
                f"the build would replace {', '.join(taken)}, which edgekiln has no record of writing. "
                "Move or delete that, or give the model or target another name in params.yaml."
            )
    if new:
        _write_claims(project, claimed | new)


def release_claims(project: Path, outputs: Iterable[str]) -> None:
    if claimed := claimed_outputs(project):
        _write_claims(project, claimed.difference(outputs))


def occupied(project: Path, paths: Iterable[str]) -> list[str]:
    """Gives the paths that are files, links, or folders with one of those in them."""

    def holds_anything(path: Path) -> bool:
        return path.is_symlink() or path.is_file() or (path.is_dir() and any(map(holds_anything, path.iterdir())))

    return sorted(path for path in paths if holds_anything(project / path))


def _is_safe_in_git(project: Path, path: str) -> bool:
    """Whether git has all of it, as with the metrics of a merge that dropped the other side's dvc.lock."""
    status = capture(["git", "status", "--porcelain", "--ignored", "--untracked-files=all", "--", path], cwd=project)
    return status.returncode == 0 and not status.stdout


def claimed_outputs(project: Path) -> set[str]:
    file = project / CLAIMS
    return set(file.read_text(encoding="utf-8").splitlines()) if file.is_file() else set()


def _write_claims(project: Path, paths: set[str]) -> None:
    write_whole(project / CLAIMS, "".join(f"{path}\n" for path in sorted(paths)).encode())


def set_aside(project: Path, folder: str, names: Iterable[str]) -> None:
    for name in sorted(names):
        # What was out of git stays out of it.
        if not (ignore := project / SET_ASIDE / ".gitignore").exists():
            write_whole(ignore, b"*\n")
        source, target = project / folder / name, _free_place(project / SET_ASIDE, Path(folder, name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)
        remove_empty_folders(source.parent, below=project / folder)
        say(f"Moved {folder}/{name} to {target.relative_to(project)}, because a build replaces all of {folder}/.")


def _free_place(home: Path, path: Path) -> Path:
    """Under `home`, or under home/2, home/3 and so on if an earlier file is in the way."""
    places = (home / (str(number) if number > 1 else "") / path for number in count(1))
    return next(place for place in places if not os.path.lexists(place) and not any(map(Path.is_file, place.parents)))
