"""Finds and repairs files whose bytes are not those that DVC has recorded.

DVC never reads an object in its cache again, and takes a file that it has checked out for whole. So a file that was cut
short in the remote passes every one of its checks, in the cache and in the workspace.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.console import say
from edgekiln.dvc_adapter import remote
from edgekiln.dvc_adapter.errors import remote_errors
from edgekiln.dvc_adapter.records import Recorded, files_of, recorded_by
from edgekiln.dvc_adapter.repository import Repository
from edgekiln.dvc_adapter.stages import Stage
from edgekiln.hashes import Hashes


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
            damaged = remote.damaged_in_remote(self._repo, files, self._hashes)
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
            present = sum(1 for _ in self._repo.dvcignore.find(self._repo.fs, str(output.path)))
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
