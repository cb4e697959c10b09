"""Lists files as DVC sees them, leaving out what .dvcignore names."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# Each set of patterns, with the folder that it is relative to. Paths are text here, since there may be 50,000.
Rules = list[tuple[str, "GitIgnoreSpec"]]


def visible_files(project: Path, folder: Path) -> list[Path]:
    """The files under `folder`, which lies in `project`, in an order that is the same everywhere."""
    return list(map(Path, sorted(path for path, ignored in _entries(project, folder) if not ignored)))


def ignored_paths(project: Path, folder: Path) -> list[str]:
    """The outermost files and folders under `folder` that DVC does not track, named from the project."""
    top = next((place for place in (project, *project.parents) if (place / ".dvc").is_dir()), project)
    return sorted(Path(path).relative_to(project).as_posix() for path, ignored in _entries(top, folder) if ignored)


def _entries(top: Path, folder: Path) -> Iterator[tuple[str, bool]]:
    parents = [top / parent for parent in reversed(folder.relative_to(top).parents)]
    return _walk(folder, [rule for parent in parents for rule in _rules_in(parent)])


def _rules_in(folder: Path) -> Rules:
    file = folder / ".dvcignore"
    if not file.is_file():
        return []
    # Every stage imports this module, and few of them list files.
    from pathspec import GitIgnoreSpec

    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return [(f"{folder}/", GitIgnoreSpec.from_lines(lines))]


def _walk(folder: Path, outer: Rules) -> Iterator[tuple[str, bool]]:
    """Each file, and each ignored folder, with whether it is ignored."""
    rules = outer + _rules_in(folder)
    for entry in list(os.scandir(folder)):
        if _is_ignored(entry.path + "/" * entry.is_dir(), rules):
            yield entry.path, True
        elif entry.is_file():
            yield entry.path, False
        elif entry.is_dir(follow_symlinks=False):
            yield from _walk(Path(entry.path), rules)


def _is_ignored(path: str, rules: Rules) -> bool:
    for base, spec in reversed(rules):
        if (verdict := spec.check_file(path.removeprefix(base)).include) is not None:
            return verdict
    return False
