"""DVC's records and hashes, read and computed without DVC, which takes a second to import."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.files import SCRATCH_ROOT, digests, locked, stamp_of, write_whole
from edgekiln.ignore import visible_files

Listing = dict[str, str]
"""MD5s, by path."""
REMEMBERED = SCRATCH_ROOT / "hashes.json"


@dataclass(frozen=True)
class Entry:
    inputs: Listing
    outputs: Listing


def read_yaml(content: bytes | None) -> dict[str, Any]:
    """Empty for a file that is missing or damaged, which then vouches for nothing."""
    # Every stage imports this module, and few of them read YAML.
    from ruamel.yaml import YAML, YAMLError

    try:
        return dict(YAML(typ="safe").load(content or b""))
    except (YAMLError, TypeError, ValueError):
        return {}


@functools.lru_cache(2)
def read_lock(content: bytes | None) -> dict[str, Entry]:
    """By DVC's name for the stage. A review asks for the same two locks several times, and parsing one is slow."""
    try:
        return {
            label: Entry(
                *({each["path"]: each.get("md5", "") for each in stage.get(key, [])} for key in ("deps", "outs"))
            )
            for label, stage in read_yaml(content)["stages"].items()
        }
    except (KeyError, TypeError, AttributeError):
        return {}


def md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def folder_md5(files: Mapping[str, str]) -> str:
    """The hash that DVC gives a folder, from those of its files."""
    listing = [{"md5": files[name], "relpath": name} for name in sorted(files)]
    return md5(json.dumps(listing).encode()) + ".dir"


def is_our_command(command: object) -> bool:
    """False for the command of a stage that the user has added."""
    return isinstance(command, str) and re.fullmatch(r"edgekiln run [\w-]+", command) is not None


def dvc_folder(project: Path) -> Path | None:
    """The .dvc/ of the repository that the project lies in."""
    return next((home for folder in (project, *project.parents) if (home := folder / ".dvc").is_dir()), None)


def data_records(project: Path) -> list[Path]:
    """The .dvc files that track data/, or its parts."""
    whole = project / "data.dvc"
    return [whole] if whole.is_file() else [file for file in (project / "data").rglob("?*.dvc") if file.is_file()]


class Hashes:
    """MD5s that were computed from a file's bytes, which is done again only once its stamp has changed.

    DVC's own may not have been: it gives a file that it checks out the hash that the file should have.
    """

    def __init__(self, project: Path, known: dict[str, list[str]] | None = None) -> None:
        self._prefix, self._known = f"{project}/", dict(known or {})

    @classmethod
    @contextmanager
    def remembered(cls, project: Path) -> Iterator["Hashes"]:
        try:
            known = dict(json.loads((project / REMEMBERED).read_bytes()))
        except (OSError, ValueError, TypeError):
            known = {}
        hashes = cls(project, known)
        try:
            yield hashes
        finally:
            # Forgetting costs only time.
            with suppress(OSError), locked((project / REMEMBERED).with_suffix(".lock"), None):
                if hashes._known != known:
                    write_whole(project / REMEMBERED, json.dumps(hashes._known).encode())

    def of(self, path: Path, *, afresh: bool = False) -> str | None:
        """None if there is no such file."""
        try:
            stamp = stamp_of(path)
            if afresh or not (digest := self.recall(str(path), stamp)):
                [digest] = digests(path, "md5")
                self.remember(str(path), stamp, digest)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        return digest

    def of_tracked(self, project: Path, path: Path) -> str:
        """As DVC would record this file or folder."""
        if not path.is_dir():
            return self.of(path) or ""
        start = len(f"{path}/")
        return folder_md5({str(file)[start:]: self.of(file) or "" for file in visible_files(project, path)})

    def recall(self, place: str, stamp: str) -> str | None:
        known_stamp, digest = self._known.get(place.removeprefix(self._prefix), (None, None))
        return digest if known_stamp == stamp else None

    def remember(self, place: str, stamp: str, digest: str) -> None:
        self._known[place.removeprefix(self._prefix)] = [stamp, digest]

    def has_seen(self, path: Path) -> bool:
        return str(path).removeprefix(self._prefix) in self._known
