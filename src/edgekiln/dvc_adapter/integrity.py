"""Finds and repairs files whose bytes are not those that DVC has recorded, in the workspace, the cache and the remote.

Some S3 servers keep what arrived of an upload that was cut off. DVC takes any object with the right name as whole, so
it would never send that file again. Nor does it read an object in its cache again, or a file that it has checked out.
So the partial file would reach every clone, and pass every one of DVC's checks there.
"""

import base64
import hashlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dvc.repo import Repo
from dvc_data.hashfile.db import HashFileDB

from edgekiln.console import say
from edgekiln.dvc_adapter.repository import Recorded, Repository, Stage, files_of, recorded_by, remote_errors
from edgekiln.records import Hashes

Entry = dict[str, Any]
"""What a remote's file system tells of an object."""

# Each kind of remote has its own words for what changes when an object does.
VERSION_KEYS = ("size", "ETag", "etag", "checksum", "mtime", "LastModified", "last_modified", "modified", "ino")


@dataclass(frozen=True)
class Fault:
    file: Recorded
    name: str
    in_workspace: bool
    """The file is damaged, and DVC takes it for whole. One that DVC sees as changed is the user's edit."""
    in_cache: bool


class Integrity:
    def __init__(self, repository: Repository, hashes: Hashes) -> None:
        self._repository, self._hashes = repository, hashes
        self._repo, self._cache = repository.in_dvc, repository.in_dvc.cache.local
        self._artifacts = f"{repository.project}/artifacts/"

    def faults(self, stage: Stage) -> Iterator[Fault]:
        for file in recorded_by(stage):
            in_cache = self._read(file, self._object(file)) not in (None, file.md5)
            differs = not file.is_listing and self._read(file, file.path) not in (None, file.md5)
            in_workspace = differs and self._is_vouched_for(file)
            if in_cache or in_workspace:
                yield Fault(file, os.path.relpath(file.path, self._repository.project), in_workspace, in_cache)

    def repair(self, stage: Stage) -> list[Fault]:
        """Mends each copy from the other. Gives the files of which neither was whole.

        The cache no longer has those, so DVC fetches them or runs the stage. A source stays in place: nothing can build
        it again, and DVC would record its removal.
        """
        lost = []
        for fault in self.faults(stage):
            file, cached = fault.file, self._object(fault.file)
            if fault.in_cache:
                if not fault.in_workspace and file.path.is_symlink() and file.path.is_file():
                    # The user has edited the file through its link.
                    self._cache.unprotect(str(file.path))
                cached.unlink(missing_ok=True)
                say(f"The copy of {fault.name} in DVC's cache was damaged, and has been removed.")
                if self._hashes.of(file.path) == file.md5:
                    self._cache.add(str(file.path), self._cache.fs, file.oid)
            if not fault.in_workspace:
                continue
            if cached.is_file():
                file.path.unlink()
                shutil.copyfile(cached, file.path)
                say(f"{fault.name} was damaged, and has been restored from DVC's cache.")
                continue
            if stage.arguments:
                file.path.unlink()
            lost.append(fault)
        return lost

    def damaged_in_remote(self, stages: Iterable[Stage], advice: str) -> list[str]:
        """The files of which the default remote holds a damaged copy."""
        files = {file.oid: file for stage in stages if not stage.in_dvc.is_import for file in recorded_by(stage)}
        with remote_errors(advice):
            damaged = _damaged_objects(self._repo, files, self._hashes)
        return sorted(os.path.relpath(files[oid].path, self._repository.project) for oid in damaged)

    def why_source_is_partial(self, stage: Stage) -> str | None:
        source = stage.in_dvc
        return (
            self.why_partial(Path(source.path), [out.dumpd() for out in source.outs]) if source.is_data_source else None
        )

    def why_partial(self, record: Path, outputs: Iterable[dict[str, Any]]) -> str | None:
        """The message for the user, if the workspace has only a part of these outputs of a .dvc file."""
        for output in outputs:
            path = record.parent / output["path"]
            if output.get("hash") == "md5" and output.get("md5") and path.exists():
                name, source = (os.path.relpath(each, self._repository.project) for each in (record, path))
                if lack := self._lack(Recorded(path, output["md5"]), output.get("nfiles", 1)):
                    return (
                        f"{source} is not all that {name} records, as after a pull that was cut off: {lack}. {name} is "
                        f"left as it was.\nTo fetch the rest, move any file that you have added out of {source}, and "
                        "run `dvc pull`.\n"
                        f"To remove or replace files on purpose, run `dvc add {source}` and commit {name}."
                    )
        return None

    def _lack(self, output: Recorded, count: int) -> str | None:
        if (files := files_of(self._repo, output)) is None:
            if self._repository.hash_of(output.path) == output.oid:
                return None
            present = len(self._repository.files_under(output.path))
            if present < count:
                return f"it has {present} of {count} files, and DVC's cache does not have the rest"
            # With no remote there is nothing to pull, and the folder can only be the user's own.
            return "it differs, and DVC's cache does not have that version" if self._repo.config["remote"] else None
        absent = [file for file in files if self._is_absent(file)]
        if not absent or (not output.is_listing and not self._repo.config["remote"]):
            return None
        first = os.path.relpath(absent[0].path, self._repository.project)
        return f"{len(absent)} of its {len(files)} files did not arrive, such as {first}"

    def _is_absent(self, file: Recorded) -> bool:
        """A file that the user has deleted or edited is still in the cache, and was in the workspace once."""
        if not self._object(file).is_file():
            return self._hashes.of(file.path) != file.md5
        was_here = self._hashes.has_seen(file.path) or self._repo.state.hashes.get(str(file.path))
        return not was_here and not file.path.exists()

    def _object(self, file: Recorded) -> Path:
        return Path(self._cache.oid_to_path(file.oid))

    def _read(self, file: Recorded, copy: Path) -> str | None:
        """An artifact is what ships, so it is read every time."""
        return self._hashes.of(copy, afresh=str(file.path).startswith(self._artifacts))

    def _is_vouched_for(self, file: Recorded) -> bool:
        _, remembered = self._repo.state.get(str(file.path), self._repo.fs)
        return bool(remembered and remembered.value == file.md5)


def _damaged_objects(repo: Repo, names: Iterable[str], hashes: Hashes) -> list[str]:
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
    if damaged := _damaged_objects(repo, whole, hashes):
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
