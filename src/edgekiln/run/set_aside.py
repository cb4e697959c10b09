"""Moves the user's files out of an output folder, which DVC replaces whole."""

import os
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from edgekiln.console import say
from edgekiln.files import remove_empty_folders, write_whole

SET_ASIDE = "set-aside"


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
