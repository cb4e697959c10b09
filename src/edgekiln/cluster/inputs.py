"""What a job may read on a worker: its declared inputs, what their plans list, its code and its toolchains."""

import functools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from edgekiln.files import sha256
from edgekiln.ignore import visible_files
from edgekiln.packed import code_root
from edgekiln.run.job import Job
from edgekiln.toolchain.mounts import READ_FOLDERS


@dataclass(frozen=True)
class Source:
    path: Path
    sha256: str


Sources = dict[str, Source]
"""By the file's path in the worker's copy of the project."""


class Inputs:
    def __init__(self, project: Path, jobs: Iterable[Job]) -> None:
        self._project = project
        self._plans = tuple(f"{output}/" for job in jobs if job.needs.data for output in job.outputs)
        self._unchanging = functools.cache(self._files)

    def of(self, job: Job, declared: Iterable[str]) -> Sources:
        """`declared` is the stage's `deps`. Whatever a container would not see at home is left out."""
        sources = dict(self._unchanging(self._code_root, "stages"))
        for step in job.steps:
            sources |= self._unchanging(self._project, f"docker/{step.toolchain.name}")
        for path in declared:
            if is_under(path, READ_FOLDERS):
                sources |= self._files(self._project, path)
        for plan in [source for name, source in sources.items() if name.startswith(self._plans)]:
            if plan.path.suffix == ".json":
                listed = _planned_files(json.loads(plan.path.read_bytes()))
                sources |= {name: Source(self._project / name, digest) for name, digest in listed}
        return sources

    @functools.cached_property
    def _code_root(self) -> Path:
        return code_root(self._project)

    @staticmethod
    def _files(root: Path, path: str) -> Sources:
        files = visible_files(root, root / path) if (root / path).is_dir() else [root / path]
        return {file.relative_to(root).as_posix(): Source(file, _hash(file, *_identity(file.stat()))) for file in files}


def is_under(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of these, or leads into one and stays there."""
    pure = PurePosixPath(path)
    return ".." not in pure.parts and any(map(pure.is_relative_to, folders))


def _planned_files(value: Any) -> Iterator[tuple[str, str]]:
    """A plan gives each file that later stages read as its `path` and `sha256`."""
    if isinstance(value, dict):
        if isinstance(path := value.get("path"), str) and "sha256" in value and is_under(path, ["data"]):
            yield path, value["sha256"]
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            yield from _planned_files(item)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@functools.lru_cache(10_000)
def _hash(file: Path, *identity: int) -> str:
    """Many jobs read the same graph. `identity` is only the cache's key."""
    return sha256(file)
