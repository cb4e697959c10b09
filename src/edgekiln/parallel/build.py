"""Builds a project, leaving the same files and the same dvc.lock as `dvc repro`.

Each stage goes to an executor as soon as what it needs is done.
"""

from bisect import insort
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from queue import SimpleQueue

from edgekiln.dvc_adapter import Ledger, Outcome, Repository, Stage, StageError
from edgekiln.environment import core_count
from edgekiln.errors import UserError, did_you_mean
from edgekiln.parallel.executor import Executor, LocalExecutor, View
from edgekiln.progress import status_line
from edgekiln.project.guard import undo_partial_records
from edgekiln.records import Hashes
from edgekiln.review.gather import only, review_after_build
from edgekiln.review.tables import print_review
from edgekiln.run.configure import Config
from edgekiln.run.job import Job
from edgekiln.run.written import make_links

Elsewhere = Callable[[Mapping[Stage, Job], View, Executor], AbstractContextManager[Executor]]
"""Makes an executor for these jobs, which leaves to the given one those that must stay on this machine."""
MODEL_STAGES = ("plan", "prepare", "check-float", "calibrate")


def build(
    project: Path,
    config: Config,
    names: Sequence[str],
    jobs: int | None,
    *,
    pull: bool = False,
    push: bool = False,
    elsewhere: Elsewhere | None = None,
) -> bool:
    """Gives whether every stage succeeded. A failure stops only the stages that need its outputs.

    `config` shows that params.yaml is valid and within its limits, which DVC's own reader does not check.
    """
    with Repository.locked(project) as repository, Hashes.remembered(project) as hashes:
        # An interrupted `dvc repro` may have left one. The source's own stage then says what is missing.
        undo_partial_records(project)
        make_links(project)
        stages = repository.project_stages()
        order = repository.build_order(select(stages, names))
        if (pull or push) and not repository.default_remote():
            raise UserError("--pull and --push need a default remote. Add one: dvc remote add --default NAME URL")
        ledger, view = Ledger(repository, hashes, pull), View(len(order))
        own = set(stages)
        job_of = {stage: config.jobs[stage.label] for stage in order if stage in own and stage.label in config.jobs}
        outcomes = run_stages(order, job_of, ledger, view, jobs, elsewhere)
        succeeded = [stage for stage in order if outcomes[stage].has_outputs]
        if push:
            with status_line("pushing to DVC's remote"):
                ledger.push(succeeded)
        written = {path for stage in succeeded if stage in job_of for path in job_of[stage].outputs}
        if scored := [name for name in config.targets if f"metrics/{name}.json" in written]:
            print_review(only(review_after_build(project), scored))
        return len(succeeded) == len(order)


def run_stages(
    order: list[Stage],
    job_of: Mapping[Stage, Job],
    ledger: Ledger,
    view: View,
    jobs: int | None,
    elsewhere: Elsewhere | None,
) -> dict[Stage, Outcome]:
    at_home = LocalExecutor(job_of, view, jobs or core_count())
    with elsewhere(job_of, view, at_home) if elsewhere else nullcontext(at_home) as executor:
        scheduler = Scheduler(order, job_of, ledger, view, executor)
        try:
            with view.shown():
                scheduler.run()
        finally:
            scheduler.write_locks()
    view.summary()
    return scheduler.outcomes


def select(stages: list[Stage], names: Sequence[str]) -> list[Stage]:
    """A name is a target, or else a model (all its targets), or else a stage as DVC names it."""
    if not names:
        return stages
    chosen = {stage for name in names for stage in _named(stages, name)}
    return [stage for stage in stages if stage in chosen]


def _named(stages: list[Stage], name: str) -> list[Stage]:
    own = [stage for stage in stages if stage.label.partition("@")[2] == name]
    if of_target := [stage for stage in own if stage.label.partition("@")[0] not in MODEL_STAGES]:
        return of_target
    if own:
        dependents = {dependent for stage in own for dependent in stage.dependents}
        return own + [stage for stage in stages if stage in dependents and "@" in stage.label]
    if by_stage := [stage for stage in stages if name in (stage.label, stage.label.partition("@")[0])]:
        return by_stage
    known = {stage.label.partition("@")[2] or stage.label for stage in stages}
    raise UserError(f"there is no target, model or stage {name!r}. {did_you_mean(name, known)}")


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
        # In a sweep, several stages may have the same work. One runs, and the others then find it in the run cache.
        self._work_of: dict[Stage, Hashable] = {}
        self._twins: dict[Hashable, list[Stage]] = {}
        self._failed_work: set[Hashable] = set()
        self._ended: SimpleQueue[tuple[Stage, Future[bool]]] = SimpleQueue()

    def run(self) -> None:
        try:
            while self._ready or self._running:
                if self._ended.empty() and (stage := self._executor.choose(self._ready, self._running)):
                    self._begin(stage)
                else:
                    self._executor.expect(self._upcoming(), self._running, self.outcomes)
                    self._collect(*self._ended.get())
        finally:
            self._executor.stop()

    def write_locks(self) -> None:
        """Writes the entries in dvc.lock of the stages that have been built or restored since the last call."""
        done = [stage for stage in self._unlocked if self.outcomes.get(stage) in (Outcome.BUILT, Outcome.RESTORED)]
        self._unlocked = [stage for stage in self._unlocked if stage not in self.outcomes]
        self._ledger.write_locks(done)

    def _upcoming(self) -> Iterator[Stage]:
        after = {stage for running in self._running for stage in running.dependents if stage in self._rank}
        next_ones = [stage for stage in after if self._waits_for[stage] <= self._running]
        yield from sorted([*self._ready, *next_ones], key=self._rank.__getitem__)

    def _begin(self, stage: Stage) -> None:
        self._ready.remove(stage)
        if not all(self.outcomes[need].has_outputs for need in stage.needs):
            return self._end(stage, Outcome.SKIPPED)
        try:
            outcome = self._ledger.finish_without_running(stage)
        except StageError as error:
            return self._fail(stage, error)
        if outcome is not None:
            return self._end(stage, outcome)
        if (work := stage.work) in self._failed_work:
            return self._end(stage, Outcome.SKIPPED)
        if work in self._twins:
            return self._twins[work].append(stage)
        if stage.variant:
            self._work_of[stage], self._twins[work] = work, []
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
        self._view.line(stage.title, f"error: {error}")
        self._end(stage, Outcome.FAILED)

    def _end(self, stage: Stage, outcome: Outcome) -> None:
        self.outcomes[stage] = outcome
        self._view.finished(stage.title, outcome)
        if stage in self._work_of:
            self._failed_work |= {self._work_of[stage]} if outcome is Outcome.FAILED else set()
            for twin in self._twins.pop(self._work_of[stage]):
                insort(self._ready, twin, key=self._rank.__getitem__)
        for dependent in stage.dependents:
            if stage in (needs := self._waits_for.get(dependent, set())):
                needs.remove(stage)
                if not needs:
                    insort(self._ready, dependent, key=self._rank.__getitem__)
