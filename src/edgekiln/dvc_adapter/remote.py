"""Guards against a remote's damaged objects.

Some S3 servers keep what arrived of an upload that was cut off. DVC takes any object with the right name as whole, so
it would never send that file again, and would hand the partial file to every clone.
"""

import base64
import hashlib
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dvc.repo import Repo
from dvc_data.hashfile.db import HashFileDB

from edgekiln.console import say
from edgekiln.hashes import Hashes

Entry = dict[str, Any]
"""What a remote's file system tells of an object."""

# Each kind of remote has its own words for what changes when an object does.
VERSION_KEYS = ("size", "ETag", "etag", "checksum", "mtime", "LastModified", "last_modified", "modified", "ino")


def check_what_is_fetched(repo: Repo) -> None:
    """DVC then drops an object whose hash is wrong, and its stage is built as if the remote had lost it."""
    repo.config["remote"].get(repo.config["core"]["remote"], {})["verify"] = True


def damaged_in_remote(repo: Repo, names: Iterable[str], hashes: Hashes) -> list[str]:
    """An object is read only if the remote's listing has no checksum that shows it to be whole."""
    store = repo.cloud.get_remote_odb()

    def is_damaged(name: str, entry: Entry) -> bool:
        md5, path = name.removesuffix(".dir"), store.oid_to_path(name)
        if store.fs.protocol == "local":
            return hashes.of(Path(path)) not in (None, md5)
        if _has_checksum(entry, md5):
            return False
        place, stamp = store.fs.unstrip_protocol(path), str([entry.get(key) for key in VERSION_KEYS])
        if hashes.recall(place, stamp) == md5:
            return False
        digest = hashlib.md5(usedforsecurity=False)
        with store.fs.open(path, "rb") as file:
            while piece := file.read(8 << 20):
                digest.update(piece)
        hashes.remember(place, stamp, digest.hexdigest())
        return digest.hexdigest() != md5

    with ThreadPoolExecutor(store.fs.jobs) as pool:
        entries = _entries(store, set(names), pool)
        verdicts = pool.map(is_damaged, entries, entries.values())
        return sorted(name for name, damaged in zip(entries, verdicts, strict=True) if damaged)


def resend_damaged(repo: Repo, names: Iterable[str], hashes: Hashes) -> None:
    """Only a whole copy from the cache replaces the remote's."""
    cache, store = repo.cache.local, repo.cloud.get_remote_odb()
    whole = (name for name in names if hashes.of(Path(cache.oid_to_path(name))) == name.removesuffix(".dir"))
    if damaged := damaged_in_remote(repo, whole, hashes):
        store.add(list(map(cache.oid_to_path, damaged)), cache.fs, damaged, check_exists=False, verify=False)
        say(f"The remote held a damaged copy or only a part of {len(damaged)} of the files. Each was sent again.")


def _entries(store: HashFileDB, names: Collection[str], pool: ThreadPoolExecutor) -> dict[str, Entry]:
    """One listing for each of the store's 256 folders at most, however many images there are. HTTP has no listings."""
    fs, by_path = store.fs, {store.oid_to_path(name): name for name in names}

    def asked(path: str) -> dict[str, Entry]:
        try:
            if not fs.CAN_TRAVERSE:
                return {path: fs.info(path)}
            return {fs.join(path, fs.name(entry["name"])): entry for entry in fs.ls(path, detail=True)}
        except FileNotFoundError:
            return {}

    answers = pool.map(asked, {fs.parent(path) for path in by_path} if fs.CAN_TRAVERSE else by_path)
    return {by_path[path]: entry for answer in answers for path, entry in answer.items() if path in by_path}


def _has_checksum(entry: Entry, md5: str) -> bool:
    """S3's ETag is the MD5 of an object that was sent in one piece. Google's storage gives it in base64."""
    in_base64 = base64.b64encode(bytes.fromhex(md5)).decode()
    return str(entry.get("ETag", "")).strip('"') == md5 or entry.get("md5Hash") == in_base64
