"""Where a build's stages run. The scheduler and DVC's bookkeeping are the same for every executor."""

import subprocess
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from edgekiln.dvc_adapter import Stage
from edgekiln.parallel.view import View
from edgekiln.run.job import Job
from edgekiln.run.process import start_stage


class Executor(Protocol):
    def choose(self, ready: Sequence[Stage], running: Collection[Stage]) -> Stage | None:
        """The first of `ready` that it can take now."""

    def start(self, stage: Stage) -> Future[bool]:
        """True once the stage's outputs are in the project. Its output and its errors go to the view."""

    def stop(self) -> None:
        """Ends whatever is still running."""


class LocalExecutor:
    """Runs each stage in a process of its own, `jobs` at a time."""

    def __init__(self, job_of: Mapping[Stage, Job], view: View, jobs: int) -> None:
        self._view, self._jobs = view, jobs
        self._timed = {stage for stage, job in job_of.items() if job.needs.quiet}
        self._pool = ThreadPoolExecutor(jobs)
        self._processes: list[subprocess.Popen[bytes]] = []

    def choose(self, ready: Sequence[Stage], running: Collection[Stage]) -> Stage | None:
        """A timed stage waits until nothing else can run, and then has the machine to itself."""
        if len(running) >= self._jobs or not self._timed.isdisjoint(running):
            return None
        untimed = next((stage for stage in ready if stage not in self._timed), None)
        return untimed if untimed or running else next(iter(ready), None)

    def start(self, stage: Stage) -> Future[bool]:
        self._view.started(stage.label)
        self._processes.append(process := start_stage(stage.folder, stage.label, stage.arguments or []))
        return self._pool.submit(self._follow, stage.label, process)

    def stop(self) -> None:
        for process in self._processes:
            process.terminate()
        self._pool.shutdown()

    def _follow(self, label: str, process: subprocess.Popen[bytes]) -> bool:
        with process:
            for line in process.stdout or ():
                self._view.lines(label, line)
        return process.returncode == 0
