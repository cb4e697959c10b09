"""Shows a build's progress: a line for each event and, on a terminal, the stages that are running."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from edgekiln.dvc_adapter import Outcome

STYLES = {Outcome.BUILT: "green", Outcome.FAILED: "bold red", Outcome.SKIPPED: "yellow"}


class View:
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
