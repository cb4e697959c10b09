"""Adds files to a project so that they can be taken out again, even after `kill -9`.

What will be added is written to a journal first. Undoing removes a file only if nothing is lost by that: a generated
file must be unchanged, and a copy must still equal its source.
"""

import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from edgekiln.console import say
from edgekiln.files import SCRATCH_ROOT, kept_on_failure, remove, sha256, write_whole

JOURNAL = ".edgekiln/unfinished.json"
# A copy appears under its own name only once it is whole.
PARTIAL_COPY = "data/.edgekiln-partial"


@dataclass(frozen=True)
class Additions:
    """Paths are relative to the project."""

    written: dict[str, str]
    """Each generated file, with its SHA-256."""
    copied: dict[str, str]
    """Each copied file, with its source."""
    made_by_dvc: list[str]
    """The .dvc files that are new."""
    folders: list[str]
    """The folders that are new, innermost first."""

    @classmethod
    def of(
        cls, project: Path, written: Mapping[str, bytes], copied: Mapping[str, Path], of_dvc: Iterable[str]
    ) -> "Additions":
        paths = [*written, *copied, JOURNAL, PARTIAL_COPY, str(SCRATCH_ROOT)]
        parents = {Path(os.path.normpath(project / path)).parent for path in paths}
        new = {folder for parent in parents for folder in (parent, *parent.parents) if not os.path.lexists(folder)}
        return cls(
            {path: hashlib.sha256(content).hexdigest() for path, content in written.items()},
            {path: str(source.absolute()) for path, source in copied.items()},
            [path for path in of_dvc if path.endswith(".dvc") and not os.path.lexists(project / path)],
            [os.path.relpath(folder, project) for folder in sorted(new, reverse=True)],
        )

    @contextmanager
    def undone_on_failure(self, project: Path, edited: Iterable[str], made: Iterable[str] = ()) -> Iterator[None]:
        """`edited` files get their old content back. Those of the `made` folders that are new are removed whole."""
        new = [project / path for path in made if not os.path.lexists(project / path)]
        try:
            with kept_on_failure(*map(project.joinpath, edited)):
                write_whole(project / JOURNAL, json.dumps(asdict(self)).encode())
                yield
        except BaseException:
            for path in new:
                remove(path)
            self._undo(project)
            raise
        (project / JOURNAL).unlink()
        with suppress(OSError):
            (project / JOURNAL).parent.rmdir()

    def _undo(self, project: Path) -> None:
        remove(project / PARTIAL_COPY)
        for name, digest in self.written.items():
            if (project / name).is_file() and sha256(project / name) == digest:
                (project / name).unlink()
        for name, source in self.copied.items():
            with suppress(OSError):
                # A source that is now a link to the copy has no content of its own.
                if not (project / name).samefile(source) and filecmp.cmp(project / name, source, shallow=False):
                    (project / name).unlink()
        for name in (*self.made_by_dvc, JOURNAL):
            (project / name).unlink(missing_ok=True)
        for name in self.folders:
            with suppress(OSError):
                Path(os.path.normpath(project / name)).rmdir()


def undo_unfinished(project: Path) -> bool:
    """Removes what a killed `init` or `add` left. Whether there was any."""
    if not (project / JOURNAL).is_file():
        return False
    additions = Additions(**json.loads((project / JOURNAL).read_bytes()))
    if "dvc.yaml" in additions.written and (project / "dvc.yaml").exists():
        # `init` writes that file last, so only the journal was left to remove.
        (project / JOURNAL).unlink()
        return False
    say("An earlier run was killed before it finished. Removing the files that it had added.")
    additions._undo(project)
    return True


def copy_place(project: Path, place: str, files: Mapping[str, Path]) -> None:
    """Copies content only: a read-only source must not give a folder that DVC cannot manage."""
    partial = project / PARTIAL_COPY
    remove(partial)
    if place not in files:
        partial.mkdir(parents=True)
    for path, source in files.items():
        target = partial / Path(path).relative_to(place)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    (project / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.move(partial, project / place)
