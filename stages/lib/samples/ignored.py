"""The files that `plan` ignores or refuses: what operating systems leave behind, and what DVC does not look at."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from stages.lib.declare.errors import UserError

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
VERSION_CONTROL = (".git", ".hg", ".dvc")


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def files_under(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """At any depth, without litter. A link to a folder is followed unless it leads back up."""
    if (real := folder.resolve()) in parents:
        return
    for entry in list(os.scandir(folder)):
        if not is_litter(entry.name):
            yield from files_under(folder / entry.name, parents | {real}) if entry.is_dir() else [folder / entry.name]


def subfolders_of(folder: Path) -> list[str]:
    """Their names in sorted order, without litter."""
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_litter(entry.name))


class Ignored:
    """DVC would neither share such a file nor see it change, so nothing may be built from one."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = {Path(path).parts for path in paths}

    def __contains__(self, path: Path) -> bool:
        return bool(self._paths) and any(path.parts[: depth + 1] in self._paths for depth in range(len(path.parts)))

    def refuse(self, path: Path) -> None:
        """Raises UserError if a file that the user has named is hidden."""
        if path in self:
            raise UserError(
                f"{path} is hidden by .dvcignore, so DVC would neither share it nor see it change. "
                "Remove the pattern that matches it, or name another file."
            )


NOTHING = Ignored()


class Untracked(Ignored):
    """What .dvcignore hides, and also the folders that DVC does not look into by itself."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        super().__init__(paths)
        self._checked: set[Path] = set()

    def refuse(self, path: Path) -> None:
        super().refuse(path)
        # data/ itself may be a link: DVC starts inside it.
        for folder in reversed(path.parents[:-2]):
            self._check(folder)
        if path.is_dir():
            self._check_all(path)

    def _check_all(self, folder: Path) -> None:
        if len(folder.parts) > 1:
            self._check(folder)
        for name in subfolders_of(folder):
            if folder / name not in self:
                self._check_all(folder / name)

    def _check(self, folder: Path) -> None:
        if folder in self._checked:
            return
        if folder.is_symlink():
            cause = "is a link to a folder"
            remedy = "Copy the folder there, link its files one by one (`cp -rs`), or make data/ itself the link."
        elif folder.name in VERSION_CONTROL:
            cause, remedy = "belongs to version control", "Move the files to another folder under data/."
        elif (folder / ".dvc").exists():
            cause = "is a DVC repository of its own"
            remedy = f"Remove {folder / '.dvc'}, or bring its files in with `dvc import`."
        else:
            self._checked.add(folder)
            return
        raise UserError(
            f"{folder} {cause}. DVC does not look into it, so a change there would rebuild nothing. {remedy}"
        )
