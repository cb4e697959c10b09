"""Files that several processes share: the user's cache, locks, and removal."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgekiln.console import say


def cache_root() -> Path:
    if chosen := os.environ.get("EDGEKILN_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "edgekiln")


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def locked(path: Path, activity: str | None) -> Iterator[None]:
    """Holds a lock across processes. The kernel drops it when its holder dies, so it is never stale.

    A wait is announced, unless there is no `activity` because it is always brief.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if activity:
                say(f"Waiting for another edgekiln that is {activity}.")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_locked(path: Path) -> bool:
    """Whether a process is holding `locked` on this file."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def remove(path: Path) -> None:
    """Removes a file, link or folder if it is there. Links are never followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        # Some tools leave read-only folders behind.
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path)


def remove_empty_folders(folder: Path, below: Path) -> None:
    """Removes `folder` and then its parents for as long as they are empty, but never `below`."""
    with suppress(OSError):
        while below in folder.parents:
            folder.rmdir()
            folder = folder.parent


def link_or_copy(source: Path, target: Path) -> None:
    """For files that are only ever read."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def write_whole(path: Path, content: bytes) -> None:
    """A full disk or an interrupt leaves the old file, never half of the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def kept_on_failure(file: Path) -> Iterator[None]:
    """For a file that is rewritten in place. If the disk fills, the old content still fits where it was."""
    old = file.read_bytes() if file.is_file() else None
    try:
        yield
    except BaseException:
        if old is None:
            file.unlink(missing_ok=True)
        else:
            file.write_bytes(old)
        raise
