"""Files that several processes share: the user's cache, locks, and removal."""

import fcntl
import functools
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from edgekiln.console import say

# On the project's filesystem, so that outputs move by a rename; in no stage's `deps`.
SCRATCH_ROOT = Path("build/.scratch")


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
                say(f"Waiting for another job that is {activity}.")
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


def digests(path: Path, *algorithms: str) -> list[str]:
    """The file is read once for all of them."""
    running = [hashlib.new(name, usedforsecurity=False) for name in algorithms]
    with path.open("rb") as file:
        while piece := file.read(1 << 18):
            for each in running:
                each.update(piece)
    return [each.hexdigest() for each in running]


def sha256(path: Path) -> str:
    return digests(path, "sha256")[0]


def sha256_once(path: Path) -> str:
    """For a large file that one command needs the hash of several times. It is read again if it has changed."""
    return _sha256_by_stamp(path, stamp_of(path))


@functools.lru_cache(10_000)
def _sha256_by_stamp(path: Path, stamp: str) -> str:
    return sha256(path)


def stamp_of(path: Path) -> str:
    """Changes whenever the file's content may have."""
    found = path.stat()
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"


def content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives where to write the new file or folder. A full disk or an interrupt leaves the old one, never half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial := path.absolute().with_name(f".{path.name}.partial"))
    try:
        yield partial
        partial.replace(path)
    finally:
        remove(partial)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
        if path.exists():
            shutil.copymode(path, partial)


def write_files(root: Path, files: Mapping[str, bytes]) -> None:
    for path, content in files.items():
        write_whole(root / path, content)


@contextmanager
def kept_on_failure(*files: Path) -> Iterator[None]:
    """For files that are rewritten in place. If the disk fills, the old content still fits where it was."""
    before = {file: content_of(file) for file in files}
    try:
        yield
    except BaseException:
        for file, old in before.items():
            if old is None:
                file.unlink(missing_ok=True)
            else:
                file.write_bytes(old)
        raise
