"""Runs each stage as soon as what it needs is done."""

import os
import subprocess
import sys
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from edgekiln.dvc_adapter import Ledger, Outcome, Stage, StageError
from edgekiln.parallel.view import View
from edgekiln.run.job import IN_BUILD, Job


class Scheduler:
    """Only the calling thread touches DVC. The others each wait for one process and pass on its output."""

    def __init__(self, order: list[Stage], job_of: dict[Stage, Job], ledger: Ledger, view: View, jobs: int) -> None:
        self.outcomes: dict[Stage, Outcome] = {}
        self._ledger, self._view, self._jobs = ledger, view, jobs
        self._unlocked = order
        self._reviewing = {stage for stage, job in job_of.items() if job.needs.review}
        self._timed = {stage for stage, job in job_of.items() if job.needs.quiet}
        # The stage that most others wait for goes first, so that no core is idle at the end.
        self._waiting = sorted(order, key=lambda stage: -len(stage.dependents))
        self._running: dict[Future[int], tuple[Stage, subprocess.Popen[str]]] = {}

    def run(self) -> None:
        with ThreadPoolExecutor(self._jobs) as pool:
            try:
                while self._waiting or self._running:
                    if (stage := self._next()) is not None:
                        self._begin(stage, pool)
                    else:
                        self._collect()
            finally:
                for _, process in self._running.values():
                    process.terminate()

    def write_locks(self) -> None:
        """Of the stages that have been built or restored since the last call."""
        done = [stage for stage in self._unlocked if self.outcomes.get(stage) in (Outcome.BUILT, Outcome.RESTORED)]
        self._unlocked = [stage for stage in self._unlocked if stage not in self.outcomes]
        self._ledger.write_locks(done)

    def _next(self) -> Stage | None:
        """A timed stage waits until nothing else can run, and then has the machine to itself."""
        if len(self._running) >= self._jobs or any(stage in self._timed for stage, _ in self._running.values()):
            return None
        ready = [stage for stage in self._waiting if all(need in self.outcomes for need in stage.needs)]
        untimed = [stage for stage in ready if stage not in self._timed]
        return next(iter(untimed if untimed or self._running else ready), None)

    def _begin(self, stage: Stage, pool: ThreadPoolExecutor) -> None:
        self._waiting.remove(stage)
        if any(self.outcomes[need] in (Outcome.FAILED, Outcome.SKIPPED) for need in stage.needs):
            return self._end(stage, Outcome.SKIPPED)
        try:
            outcome = self._ledger.finish_without_running(stage)
        except StageError as error:
            return self._fail(stage, error)
        if outcome is not None:
            return self._end(stage, outcome)
        if stage in self._reviewing:
            self.write_locks()
        self._view.started(stage.label)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "edgekiln", *(stage.arguments or [])],
            cwd=stage.folder,
            env={**os.environ, "DVC_STAGE": stage.label, IN_BUILD: "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            # Ctrl-C then reaches it once, from `run`, and not a second time while it clears up.
            start_new_session=True,
        )
        self._running[pool.submit(self._follow, stage.label, process)] = (stage, process)

    def _follow(self, label: str, process: subprocess.Popen[str]) -> int:
        with process:
            for line in process.stdout or ():
                self._view.line(label, line.rstrip())
        return process.returncode

    def _collect(self) -> None:
        for future in wait(self._running, return_when=FIRST_COMPLETED).done:
            stage, _ = self._running.pop(future)
            if future.result() != 0:
                self._end(stage, Outcome.FAILED)
                continue
            try:
                self._ledger.record(stage)
            except StageError as error:
                self._fail(stage, error)
            else:
                self._end(stage, Outcome.BUILT)

    def _fail(self, stage: Stage, error: StageError) -> None:
        self._view.line(stage.label, f"error: {error}")
        self._end(stage, Outcome.FAILED)

    def _end(self, stage: Stage, outcome: Outcome) -> None:
        self.outcomes[stage] = outcome
        self._view.finished(stage.label, outcome)
