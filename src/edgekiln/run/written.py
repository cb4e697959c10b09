"""Lets DVC see that an output folder holds a file which no stage wrote, before it clears that folder.

A stage cannot depend on the outputs of later stages, so `guard` has links to their folders as outputs of its own. A
.dvcignore beside the links hides every file that a stage wrote. To DVC the links are then empty, and `guard` is up to
date, until somebody saves another file there. All of this is committed, so that it holds in a clone too.
"""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from edgekiln.files import SCRATCH_ROOT, locked, remove, write_whole

WATCH = Path(".edgekiln/watch")
LIST = WATCH / ".dvcignore"
WATCHED = ("artifacts", "build")
# `report` depends on the last link, through which nothing is hidden. DVC remembers hashes by path, so there it reads
# the bytes of a file that it has checked out.
LINKS = {f"{folder}.link": folder for folder in WATCHED} | {"bytes.link": "artifacts"}
LITTER = ("__pycache__", ".DS_Store", "._*", "Thumbs.db", "desktop.ini")
# DVC warns of an output that is empty, and does not hash a folder that is.
FILLER = ".empty"

_HEADER = "# Written by each build, and committed with dvc.lock: the files that the stages write.\n"
FILES = {
    f"{WATCH}/.gitignore": b"# `dvc exp run` would follow the links, and commit the outputs.\n/*/*\n",
    # Two branches that each add a target merge without a conflict.
    f"{WATCH}/.gitattributes": b".dvcignore text eol=lf merge=union\n",
    # It has no line end for git to convert.
    "artifacts/.gitkeep": b"Links in .edgekiln/watch/ lead to this folder, so git keeps it.",
}

Names = dict[str, set[str]]
"""By output folder, the names of files in it."""


def make_links(project: Path) -> None:
    note(project, {})
    for path, content in FILES.items():
        if not (project / path).is_file():
            write_whole(project / path, content)
    for name, place in LINKS.items():
        link = project / WATCH / name
        if not link.is_symlink():
            # A copy of the project may have followed the link.
            remove(link)
            link.symlink_to(f"../../{place}")
    for folder in _parts_of_build(project):
        folder.mkdir(parents=True, exist_ok=True)


def write_markers(project: Path) -> None:
    """The outputs of `folders` and `guard` that DVC caches. Their content never changes."""
    for path in re.findall(r"\b(?:artifacts|build)[\w/-]*/\.guarded\b", _stages_text(project)):
        if not (project / path).exists():
            write_whole(project / path, b"The stage `guard` looks into this folder.\n")
    for folder in _parts_of_build(project):
        if not any(folder.iterdir()):
            (folder / FILLER).mkdir()


def files_in(folder: Path) -> set[str]:
    """The names of the files and links under a folder, but for what the system leaves."""
    found = set()
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _is_litter(name)]
        links = (name for name in folders if Path(parent, name).is_symlink())
        found |= {os.path.relpath(Path(parent, name), folder) for name in (*files, *links) if not _is_litter(name)}
    return found


def listed(project: Path) -> Names:
    names: Names = {}
    folder = ""
    for line in (project / LIST).read_text("utf-8", "replace").splitlines() if (project / LIST).is_file() else ():
        path = re.sub(r"\\(.)", r"\1", re.sub(r"^!?/(\w+)\.link", r"\1", line))
        if line.startswith("!") and line.endswith("/**/*"):
            names.setdefault(folder := path.removesuffix("/**/*"), set())
        elif line.startswith("/") and path.startswith(f"{folder}/") and not line.endswith("/*"):
            names[folder].add(path.removeprefix(f"{folder}/"))
    return names


def note(project: Path, names: Mapping[str, set[str]]) -> None:
    """Adds to the list. Nothing leaves it, since DVC may bring any earlier output back from its run cache."""
    with locked(project / SCRATCH_ROOT / "written.lock", None):
        known = listed(project)
        watched = (folder for folder in names if PurePosixPath(folder).parts[0] in WATCHED)
        after = known | {folder: known.get(folder, set()) | names[folder] for folder in watched}
        if after != known or not (project / LIST).is_file():
            write_whole(project / LIST, _patterns(after).encode())


def note_outputs(project: Path, outputs: Iterable[str], root: Path | None = None) -> None:
    """For outputs that have just been written under `root`, which is the project unless given, or are yet to be."""
    folders = {path: (root or project) / path for path in outputs}
    names = {path: files_in(folder) for path, folder in folders.items() if not folder.is_file()}
    note(project, names)
    for folder in _parts_of_build(project):
        with suppress(OSError):
            (folder / FILLER).rmdir()


def _stages_text(project: Path) -> str:
    file = project / "dvc.yaml"
    return file.read_text("utf-8", "replace") if file.is_file() else ""


def _parts_of_build(project: Path) -> list[Path]:
    return [project / "build" / part for part in re.findall(r"/build\.link/([\w-]+)", _stages_text(project))]


def _patterns(names: Names) -> str:
    """All is hidden, then each output folder is shown, and then its own files are hidden again."""
    lines = ["/artifacts.link/*", "/build.link/*/*", "/build.link/*/*/*"]
    for folder in sorted(names):
        top, *parts = map(escaped, folder.split("/"))
        steps = ["/".join([f"/{top}.link", *parts[:count]]) for count in range(len(parts) + 1)]
        lines += ["", *(f"!{step}/" for step in steps[1:]), f"!{steps[-1]}/**/*"]
        lines += [f"{steps[-1]}/{escaped(name)}" for name in sorted(names[folder])]
    return _HEADER + "\n".join([*lines, "", *LITTER, ""])


def escaped(name: str) -> str:
    return re.sub(r"([\\*?\[\]])", r"\\\1", name)


def _is_litter(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in LITTER)
