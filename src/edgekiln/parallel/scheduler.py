"""Hands each stage to an executor as soon as what it needs is done."""

from bisect import insort
from collections.abc import Mapping
from concurrent.futures import Future
from queue import SimpleQueue

from edgekiln.dvc_adapter import Ledger, Outcome, Stage, StageError
from edgekiln.parallel.executor import Executor
from edgekiln.parallel.view import View
from edgekiln.run.job import Job


class Scheduler:
    """Only the calling thread touches DVC."""

    def __init__(
        self, order: list[Stage], job_of: Mapping[Stage, Job], ledger: Ledger, view: View, executor: Executor
    ) -> None:
        self.outcomes: dict[Stage, Outcome] = {}
        self._ledger, self._view, self._executor = ledger, view, executor
        self._unlocked = order
        self._reviewing = {stage for stage, job in job_of.items() if job.needs.review}
        # The stage that most others wait for goes first, so that no core is idle at the end.
        self._rank = {stage: (-len(stage.dependents), index) for index, stage in enumerate(order)}
        self._waits_for = {stage: set(stage.needs) for stage in order}
        self._ready = sorted((stage for stage in order if not stage.needs), key=self._rank.__getitem__)
        self._running: set[Stage] = set()
        self._ended: SimpleQueue[tuple[Stage, Future[bool]]] = SimpleQueue()

    def run(self) -> None:
        try:
            while self._ready or self._running:
                if self._ended.empty() and (stage := self._executor.choose(self._ready, self._running)):
                    self._begin(stage)
                else:
                    self._collect(*self._ended.get())
        finally:
            self._executor.stop()

    def write_locks(self) -> None:
        """Writes the entries in dvc.lock of the stages that have been built or restored since the last call."""
        done = [stage for stage in self._unlocked if self.outcomes.get(stage) in (Outcome.BUILT, Outcome.RESTORED)]
        self._unlocked = [stage for stage in self._unlocked if stage not in self.outcomes]
        self._ledger.write_locks(done)

    def _begin(self, stage: Stage) -> None:
        self._ready.remove(stage)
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
        self._running.add(stage)
        self._executor.start(stage).add_done_callback(lambda future: self._ended.put((stage, future)))

    def _collect(self, stage: Stage, succeeded: Future[bool]) -> None:
        self._running.remove(stage)
        if not succeeded.result():
            return self._end(stage, Outcome.FAILED)
        try:
            self._ledger.record(stage)
        except StageError as error:
            return self._fail(stage, error)
        self._end(stage, Outcome.BUILT)

    def _fail(self, stage: Stage, error: StageError) -> None:
        self._view.line(stage.label, f"error: {error}")
        self._end(stage, Outcome.FAILED)

    def _end(self, stage: Stage, outcome: Outcome) -> None:
        self.outcomes[stage] = outcome
        self._view.finished(stage.label, outcome)
        for dependent in stage.dependents:
            if stage in (needs := self._waits_for.get(dependent, set())):
                needs.remove(stage)
                if not needs:
                    insort(self._ready, dependent, key=self._rank.__getitem__)
