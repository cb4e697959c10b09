"""What a container may see of the host: the folders that stages read, and what their links point to.

The project's root is never mounted, since .git, .env and .dvc/config.local hold credentials.
"""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.files import overlap
from edgekiln.packed import code_root

PROJECT = "/project"
READ_FOLDERS = ("docker", "data", "build", "artifacts", "metrics")
PRIVATE = (".git", ".env", ".dvc/config", ".dvc/config.local")
SCRATCH_NAME = ".scratch"
MAX_MOUNTS = 100

_CACHE_OBJECT = re.compile(r"(.*/files/md5)/[0-9a-f]{2}/[0-9a-f]{30}")


def read_only_mounts(project: Path) -> dict[str, str]:
    """Gives the path on the host for each path in the container."""
    sources = {"stages": code_root(project) / "stages"} | {name: project / name for name in READ_FOLDERS}
    folders = {f"{PROJECT}/{name}": str(folder.resolve()) for name, folder in sources.items() if folder.is_dir()}
    targets: dict[str, str] = {}
    pending = list(folders.items())
    while pending:
        for inside, host in _link_targets(*pending.pop()):
            if inside not in targets and not _within(inside, folders) and Path(host).exists():
                targets[inside] = os.path.realpath(host)
                if Path(host).is_dir() and not host.endswith("/files/md5"):
                    folders[inside] = targets[inside]
                    pending.append((inside, targets[inside]))
    if len(targets) > MAX_MOUNTS:
        targets = _by_folder(targets)
    mounts = folders | targets
    _check(project, mounts)
    return {inside: host for inside, host in mounts.items() if not _within(inside, mounts)}


def _link_targets(inside: str, host: str) -> Iterator[tuple[str, str]]:
    """Where each link under a folder leads, as the container will resolve it and as the host does."""
    try:
        entries = list(os.scandir(host))
    except OSError:
        # Another stage is replacing this folder, or it cannot be read. Either way this stage does not use it.
        return
    for entry in entries:
        if entry.is_symlink():
            try:
                text = os.readlink(entry.path)  # noqa: PTH115 (a Path for each of 50,000 links is slow)
            except OSError:
                continue
            if cache := _CACHE_OBJECT.fullmatch(text):
                text = cache[1]
            yield posixpath.normpath(posixpath.join(inside, text)), posixpath.join(host, text)
        elif entry.is_dir() and entry.name != SCRATCH_NAME:
            yield from _link_targets(f"{inside}/{entry.name}", entry.path)


def _within(path: str, folders: dict[str, str]) -> bool:
    while path := path.rpartition("/")[0]:
        if path in folders:
            return True
    return False


def _by_folder(targets: dict[str, str]) -> dict[str, str]:
    """Engines cannot mount files by the thousand, so linked files are reached through their folders."""
    grouped = {}
    for inside, host in targets.items():
        whole = posixpath.basename(inside) == posixpath.basename(host) and not Path(host).is_dir()
        grouped.update({posixpath.dirname(inside): posixpath.dirname(host)} if whole else {inside: host})
    return grouped


def _check(project: Path, mounts: dict[str, str]) -> None:
    private = [project.resolve() / name for name in PRIVATE]
    for host in map(Path, mounts.values()):
        if Path.home().resolve().is_relative_to(host) or any(overlap(path, host) for path in private):
            raise UserError(
                f"a link in the project would put {host} into the container, and it may hold credentials. "
                "Move the linked files to a folder of their own, or copy them into data/."
            )
    if len(mounts) > 20 * MAX_MOUNTS:
        raise UserError(
            f"links in the project lead to {len(mounts):,} places outside it, which is too many to mount. "
            "Run `dvc add data`, which takes the files into DVC's cache."
        )
