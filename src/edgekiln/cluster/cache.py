"""What a worker keeps on its disk: files by their hash, up to a limit, and a folder for each running job."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgekiln import environment
from edgekiln.files import cache_folder, link_or_copy, locked, remove, sha256
from edgekiln.run.memo import MEMOS


class FileCache:
    """A job gets hard links, so it loses nothing when another job trims the cache."""

    def __init__(self) -> None:
        self._folder = cache_folder("cluster/files")
        self._limit = environment.size("EDGEKILN_WORKER_CACHE", "20g")

    def fetch(self, digest: str, target: Path) -> bool:
        """Whether the cache had an undamaged copy to put at `target`."""
        try:
            link_or_copy(self._folder / digest, target)
        except FileNotFoundError:
            return False
        if sha256(target) == digest:
            target.touch()
            return True
        target.unlink()
        (self._folder / digest).unlink(missing_ok=True)
        return False

    def add(self, digest: str, file: Path) -> None:
        with suppress(OSError):
            (self._folder / digest).hardlink_to(file)

    def trim(self) -> None:
        """Removes the files that were used longest ago."""
        files = []
        for entry in list(os.scandir(self._folder)):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > self._limit:
                Path(path).unlink(missing_ok=True)


@contextmanager
def job_folder() -> Iterator[Path]:
    """An empty project, which shares only the worker's memos. Those of killed jobs are removed first."""
    jobs = cache_folder("cluster/jobs")
    with locked(jobs.with_suffix(".lock"), None):
        for other in list(jobs.iterdir()):
            with suppress(OSError), (other / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(other)
        folder = Path(tempfile.mkdtemp(dir=jobs, prefix=""))
        fcntl.flock(held := (folder / "lock").open("a"), fcntl.LOCK_EX)
    try:
        (folder / "dvc.yaml").touch()
        (folder / MEMOS).parent.mkdir(parents=True)
        (folder / MEMOS).symlink_to(cache_folder("cluster/memos"))
        yield folder
    finally:
        with held, suppress(OSError):
            remove(folder)
