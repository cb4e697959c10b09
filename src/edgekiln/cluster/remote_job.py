"""The driver's side of one job on the cluster: it answers the worker's calls, and moves the outputs into place."""

import functools
import json
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from edgekiln.cluster.protocol import Dismissal, Listing, Order, Parcel, pack, unpack
from edgekiln.dvc_adapter import Stage
from edgekiln.errors import UserError
from edgekiln.files import sha256, sha256_once
from edgekiln.ignore import visible_files
from edgekiln.packed import code_root
from edgekiln.parallel.executor import View
from edgekiln.run.job import Job
from edgekiln.run.scratch import logs_folder, publish, stage_scratch
from edgekiln.toolchain.sandbox import READ_FOLDERS


@dataclass(frozen=True)
class Source:
    path: Path
    sha256: str


Sources = dict[str, Source]
"""By the file's path in the worker's copy of the project."""


class Inputs:
    """What a job may read on a worker: its declared inputs, what their plans list, its code and its toolchains."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._plans = tuple({f"{output}/" for job in jobs if job.needs.data for output in job.outputs})
        self._unchanging, self._code_root = functools.cache(self._files), functools.cache(code_root)

    def of(self, project: Path, job: Job, declared: Iterable[str]) -> Sources:
        """`declared` is the stage's `deps`. Whatever a container would not see at home is left out."""
        sources = dict(self._unchanging(self._code_root(project), "stages"))
        for step in job.steps:
            sources |= self._unchanging(project, f"docker/{step.toolchain.name}")
        for path in declared:
            if is_under(path, READ_FOLDERS):
                sources |= self._files(project, path)
        for plan in [source for name, source in sources.items() if name.startswith(self._plans)]:
            if plan.path.suffix == ".json":
                listed = _planned_files(json.loads(plan.path.read_bytes()))
                sources |= {name: Source(project / name, digest) for name, digest in listed}
        return sources

    @staticmethod
    def _files(root: Path, path: str) -> Sources:
        files = visible_files(root, root / path) if (root / path).is_dir() else [root / path]
        return {file.relative_to(root).as_posix(): Source(file, sha256_once(file)) for file in files}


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


@dataclass(frozen=True)
class Driver:
    """What the jobs of one build share."""

    inputs: Inputs
    view: View
    runtime: str
    sent: Counter[str] = field(default_factory=Counter)
    """How many `data` files, `other` files and `bytes` have gone to workers."""
    counting: threading.Lock = field(default_factory=threading.Lock)


class RemoteJob:
    """If Ray runs the task again, the new attempt takes over, and the old one is dismissed at its next call."""

    def __init__(self, driver: Driver, stage: Stage, job: Job) -> None:
        self.job, self._driver, self._stage = job, driver, stage
        self.title = stage.title
        self.node: str | None = None
        self._lock = threading.Lock()
        self._attempts: list[str] = []
        self._is_open = True
        self._sources: Sources = {}
        self._parcels: Iterator[Parcel] = iter(())
        self._listing = Listing({}, [], [])
        self._scratch: Path | None = None
        self._cleanup = ExitStack()

    def answer(self, attempt: str, method: str, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            if attempt not in self._attempts:
                self._attempts.append(attempt)
            if attempt != self._attempts[-1] or not self._is_open:
                return Dismissal()
            return getattr(self, f"_on_{method}")(*arguments)

    def close(self, *, succeeded: bool) -> None:
        """Keeps the outputs of a job that has succeeded, or the logs of one that has not."""
        with self._lock, self._cleanup:
            self._is_open, self._sources = False, {}
            project, label, logs = self._stage.folder, self.job.label, logs_folder(self.job.label).as_posix()
            if self._scratch is None:
                return
            if succeeded:
                self._check_received(self._scratch / "out")
                publish(project, label, self._scratch, self.job.outputs)
            elif (self._scratch / "out" / logs).is_dir():
                publish(project, label, self._scratch, [logs])

    def _on_begin(self, node: str) -> Order:
        job, view = self.job, self._driver.view
        if self.node is None:
            view.started(self.title)
        else:
            view.line(self.title, "Its worker was lost, so it is running again.")
        self.node, self._scratch = node, None
        self._cleanup.close()
        self._sources = self._driver.inputs.of(self._stage.folder, job, self._stage.inputs)
        return Order(
            job.label,
            self._stage.arguments or [],
            {name: source.sha256 for name, source in self._sources.items()},
            job.outputs,
            self._driver.runtime,
            os.environ.get("EDGEKILN_MEMORY", ""),
            [wheel for step in job.steps if (wheel := (step.toolchain.sdk or {}).get("wheel"))],
        )

    def _on_request(self, names: list[str]) -> None:
        self._parcels = pack([(name, self._sources[name].path) for name in names])
        with self._driver.counting:
            self._driver.sent.update("data" if name.startswith("data/") else "other" for name in names)

    def _on_next_parcel(self) -> list[Any]:
        """In a list, so that Ray passes the reference on without fetching the content."""
        import ray

        if (parcel := next(self._parcels, None)) is None:
            return []
        with self._driver.counting:
            self._driver.sent["bytes"] += sum(len(piece) for _, piece in parcel)
        return [ray.put(parcel)]

    def _on_show(self, lines: bytes) -> None:
        self._driver.view.lines(self.title, lines)

    def _on_expect(self, listing: Listing) -> None:
        allowed = [*self.job.outputs, logs_folder(self.job.label).as_posix()]
        if others := [name for name in (*listing.hashes, *listing.folders) if not is_under(name, allowed)]:
            raise UserError(f"the worker sent {others[0]}, which is no output of this stage.")
        self._listing = listing
        self._scratch = self._cleanup.enter_context(stage_scratch(self._stage.folder, self.job.label, {}))
        for folder in listing.folders:
            (self._scratch / "out" / folder).mkdir(parents=True, exist_ok=True)

    def _on_deliver(self, references: list[Any]) -> None:
        import ray

        try:
            parcel: Parcel = ray.get(references[0])
        except ray.exceptions.ObjectLostError:
            # The worker has died, and Ray will run the job again.
            return
        assert self._scratch is not None
        unpack([piece for piece in parcel if piece[0] in self._listing.hashes], self._scratch / "out")

    def _check_received(self, folder: Path) -> None:
        for name, digest in self._listing.hashes.items():
            if not (folder / name).is_file() or sha256(folder / name) != digest:
                raise UserError(f"{name} was damaged on its way from the worker, so no output was kept. Build again.")
        for name in self._listing.executable:
            (folder / name).chmod((folder / name).stat().st_mode | 0o111)
