"""MD5s that were computed from a file's bytes.

DVC's own may not have been: it gives a file that it checks out the hash that the file should have.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgekiln.files import locked, write_whole
from edgekiln.run.scratch import SCRATCH_ROOT

FILE = SCRATCH_ROOT / "hashes.json"


class Hashes:
    """A file is read again only once its size, its times or its inode have changed."""

    def __init__(self, project: Path, known: dict[str, list[str]] | None = None) -> None:
        self._prefix, self._known = f"{project}/", dict(known or {})

    @classmethod
    @contextmanager
    def remembered(cls, project: Path) -> Iterator["Hashes"]:
        try:
            known = dict(json.loads((project / FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            known = {}
        hashes = cls(project, known)
        try:
            yield hashes
        finally:
            # Forgetting costs only time.
            with suppress(OSError), locked((project / FILE).with_suffix(".lock"), None):
                if hashes._known != known:
                    write_whole(project / FILE, json.dumps(hashes._known).encode())

    def of(self, path: Path, *, afresh: bool = False) -> str | None:
        """None if there is no such file."""
        try:
            found = path.stat()
            stamp = f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"
            if afresh or not (digest := self.recall(str(path), stamp)):
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
                self.remember(str(path), stamp, digest)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        return digest

    def recall(self, place: str, stamp: str) -> str | None:
        known_stamp, digest = self._known.get(place.removeprefix(self._prefix), (None, None))
        return digest if known_stamp == stamp else None

    def remember(self, place: str, stamp: str, digest: str) -> None:
        self._known[place.removeprefix(self._prefix)] = [stamp, digest]

    def has_seen(self, path: Path) -> bool:
        return str(path).removeprefix(self._prefix) in self._known
