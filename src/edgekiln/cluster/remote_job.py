"""The driver's side of one job on the cluster: it answers the worker's calls, and moves the outputs into place."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgekiln.cluster.inputs import Inputs, Sources, is_under
from edgekiln.cluster.protocol import Dismissal, Listing, Order, Parcel, pack, unpack
from edgekiln.dvc_adapter import Stage
from edgekiln.errors import UserError
from edgekiln.files import sha256
from edgekiln.parallel.view import View
from edgekiln.run.job import Job
from edgekiln.run.scratch import logs_folder, publish, stage_scratch


@dataclass(frozen=True)
class Driver:
    """What the jobs of one build share."""

    project: Path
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
            project, label, logs = self._driver.project, self.job.label, logs_folder(self.job.label).as_posix()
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
            view.started(job.label)
        else:
            view.line(job.label, "Its worker was lost, so it is running again.")
        self.node, self._scratch = node, None
        self._cleanup.close()
        self._sources = self._driver.inputs.of(job, self._stage.inputs)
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
        self._driver.view.lines(self.job.label, lines)

    def _on_expect(self, listing: Listing) -> None:
        allowed = [*self.job.outputs, logs_folder(self.job.label).as_posix()]
        if others := [name for name in (*listing.hashes, *listing.folders) if not is_under(name, allowed)]:
            raise UserError(f"the worker sent {others[0]}, which is no output of this stage.")
        self._listing = listing
        self._scratch = self._cleanup.enter_context(stage_scratch(self._driver.project, self.job.label, {}))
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
