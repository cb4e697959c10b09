"""Where a build's stages run, and how their progress is shown."""

import subprocess
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from edgekiln.dvc_adapter import Outcome, Stage
from edgekiln.run.job import Job
from edgekiln.run.process import start_stage

STYLES = {Outcome.BUILT: "green", Outcome.FAILED: "bold red", Outcome.SKIPPED: "yellow"}


class View:
    """A line for each event and, on a terminal, the stages that are running."""

    def __init__(self, total: int) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            *(BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._bar = self._progress.add_task("", total=total)
        self._total = total
        self._began = time.monotonic()
        self._running: dict[str, float] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._runtimes: set[str] = set()
        self._lock = threading.Lock()

    @contextmanager
    def shown(self) -> Iterator[None]:
        if self._console.is_terminal:
            with self._progress:
                yield
        else:
            yield

    def started(self, label: str) -> None:
        self._running[label] = time.monotonic()
        self._progress.update(self._bar, description=", ".join(self._running))

    def note(self, text: str) -> None:
        self._console.print(text)

    def lines(self, label: str, output: bytes) -> None:
        for line in output.splitlines():
            self.line(label, line.decode(errors="replace").rstrip())

    def line(self, label: str, text: str) -> None:
        """A line of a stage's output. Each toolchain's runtime is printed once, not for every stage."""
        own = text.removeprefix(f"{label}: ")
        with self._lock:
            if own == text or " toolchain, " not in own:
                self._console.print(f"  {label} | {own}")
            elif own not in self._runtimes:
                self._runtimes.add(own)
                self._console.print(own)

    def finished(self, label: str, outcome: Outcome) -> None:
        self._outcomes[label] = outcome
        started = self._running.pop(label, None)
        self._progress.update(self._bar, advance=1, description=", ".join(self._running))
        if outcome is not Outcome.UNCHANGED:
            took = "" if started is None else f" in {time.monotonic() - started:.1f} s"
            text = f"[{len(self._outcomes)}/{self._total}] {label} {outcome.value}{took}"
            self._console.print(text, style=STYLES.get(outcome))

    def summary(self) -> None:
        counts = Counter(self._outcomes.values())
        tally = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in Outcome if counts[outcome])
        self._console.print(f"Stages: {tally}, in {time.monotonic() - self._began:.1f} s.")
        if failed := [label for label, outcome in self._outcomes.items() if outcome is Outcome.FAILED]:
            self._console.print(f"error: {', '.join(failed)} failed; see above.", style=STYLES[Outcome.FAILED])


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
