"""Where a build's stages run, and how their progress is shown."""

import subprocess
import threading
import time
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from edgekiln.dvc_adapter import Outcome, Stage
from edgekiln.progress import WATCHED, Display
from edgekiln.run.job import EARLY, Job, Needs
from edgekiln.run.process import give_turn, start_stage

STYLES = {Outcome.BUILT: "green", Outcome.FAILED: "bold red", Outcome.SKIPPED: "yellow"}


class View(Display):
    """A line for each stage that ends, above the stages that are running. A stage is known by its `title`."""

    def __init__(self, total: int, *, is_brief: bool = False) -> None:
        """A brief view names only the stages that run, and shows a stage's output only if it fails."""
        super().__init__(total)
        self._is_brief, self._held = is_brief, dict[str, list[str]]()
        self._outcomes: dict[str, Outcome] = {}
        self._runtimes: set[str] = set()
        self._lock = threading.Lock()

    def line(self, label: str, text: str) -> None:
        """A line of a stage's output. Each toolchain's runtime is printed once, not for every stage."""
        stage = label.partition(" ")[0]
        own = text.removeprefix(f"{stage}: ")
        with self._lock:
            if own == text or " toolchain, " not in own:
                say = self._held.setdefault(label, []).append if self._is_brief else self.note
                say(f"  {label} | " + own.removeprefix(f"{stage.partition('@')[2]}: "))
            elif own not in self._runtimes:
                self._runtimes.add(own)
                self.note(own)

    def finished(self, label: str, outcome: Outcome) -> None:
        self._outcomes[label], seconds = outcome, self.ended(label)
        self.done = len(self._outcomes)
        if (held := self._held.pop(label, None)) and outcome is Outcome.FAILED:
            self.note("\n".join(held))
        if outcome in (Outcome.BUILT, Outcome.FAILED) or not (self._is_brief or outcome is Outcome.UNCHANGED):
            took = "" if seconds is None else f" in {seconds:.1f} s"
            self.note(f"[{self.done}/{self.total}] {label} {outcome.value}{took}", STYLES.get(outcome))

    def summary(self) -> None:
        counts = Counter(self._outcomes.values())
        tally = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome if counts[outcome])
        self.note(f"Stages: {tally}, in {time.monotonic() - self.began:.1f} s.")
        if failed := [label for label, outcome in self._outcomes.items() if outcome is Outcome.FAILED]:
            self.note(f"error: {', '.join(failed)} failed; see above.", STYLES[Outcome.FAILED])


class Executor(Protocol):
    def choose(self, ready: Sequence[Stage], running: Collection[Stage]) -> Stage | None:
        """The first of `ready` that it can take now."""

    def start(self, stage: Stage) -> Future[bool]:
        """True once the stage's outputs are in the project. Its output and its errors go to the view."""

    def expect(self, upcoming: Iterable[Stage], running: Collection[Stage], ended: Container[Stage]) -> None:
        """It may get ready for these stages, which wait only for running ones. Some will end without running."""

    def stop(self) -> None:
        """Ends whatever is still running."""


class LocalExecutor:
    """Runs each stage in a process of its own, `jobs` at a time."""

    def __init__(self, job_of: Mapping[Stage, Job], view: View, jobs: int) -> None:
        self._job_of, self._view, self._jobs = job_of, view, jobs
        self._timed = {stage for stage, job in job_of.items() if job.needs.quiet}
        self._pool = ThreadPoolExecutor(jobs)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._early: dict[Stage, subprocess.Popen[bytes]] = {}
        self._dismissed: list[subprocess.Popen[bytes]] = []

    def choose(self, ready: Sequence[Stage], running: Collection[Stage]) -> Stage | None:
        """A timed stage waits until nothing else can run, and then has the machine to itself."""
        if len(running) >= self._jobs or not self._timed.isdisjoint(running):
            return None
        untimed = next((stage for stage in ready if stage not in self._timed), None)
        return untimed if untimed or running else next(iter(ready), None)

    def start(self, stage: Stage) -> Future[bool]:
        self._view.started(stage.title)
        if process := self._early.pop(stage, None):
            give_turn(process)
        self._processes.append(process := process or self._process(stage))
        return self._pool.submit(self._follow, stage.title, process)

    def expect(self, upcoming: Iterable[Stage], running: Collection[Stage], ended: Container[Stage]) -> None:
        """A free core starts the next stage's container and loads its libraries, which takes about a second."""
        for stage in [stage for stage in self._early if stage in ended]:
            self._dismiss(stage)
        # `configure`, which is no job, writes the job files.
        if not all(stage in self._job_of and stage not in self._timed for stage in running):
            return
        for stage in upcoming:
            if len(running) + len(self._early) >= self._jobs:
                break
            if stage not in self._early and self._may_be_early(stage):
                self._early[stage] = self._process(stage, **{EARLY: "1"})

    def stop(self) -> None:
        for stage in list(self._early):
            self._dismiss(stage)
        for process in self._processes:
            process.terminate()
        self._pool.shutdown()
        for process in self._dismissed:
            process.communicate()

    def _may_be_early(self, stage: Stage) -> bool:
        """A second timed stage could be loading as the first is timed. For other needs, the host reads the inputs."""
        job = self._job_of.get(stage)
        return job is not None and job.needs in (Needs(), Needs(quiet=self._timed.isdisjoint(self._early)))

    def _dismiss(self, stage: Stage) -> None:
        self._dismissed.append(process := self._early.pop(stage))
        process.terminate()

    def _process(self, stage: Stage, **variables: str) -> subprocess.Popen[bytes]:
        variables |= {WATCHED: "1"} if self._view.is_live else {}
        return start_stage(stage.folder, stage.label, stage.arguments or [], variables)

    def _follow(self, label: str, process: subprocess.Popen[bytes]) -> bool:
        with process:
            for line in process.stdout or ():
                self._view.lines(label, line)
        return process.returncode == 0
