"""Progress in a terminal: one view that is redrawn in place, under the lines that stay.

A stage's output is a pipe, so it cannot draw. Where `WATCHED` is set, it writes what it is doing as a line that starts
with `MARK`, and the process that owns the terminal shows the latest. Otherwise it writes a plain line now and then.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType

WATCHED, MARK = "EDGEKILN_WATCHED", "\x1f"
MOST_ROWS = 8


def is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM", "") not in ("dumb", "unknown")


class Display:
    """A row for each thing that is running and, with a `total`, a bar for them all. Any thread may call it."""

    def __init__(self, total: int = 0, file: IO[str] | None = None) -> None:
        # Most stages never draw, and each would pay for this import.
        from rich.console import Console
        from rich.spinner import Spinner

        self._is_stderr = file is None
        self.is_live = file is not None or is_terminal()
        self._console = Console(file=file, stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._spinner, self.began = Spinner("dots" if self._console.encoding == "utf-8" else "line"), time.monotonic()
        self.total, self.done = total, 0
        self._started: dict[str, float] = {}
        self._doing: dict[str, str] = {}

    @contextmanager
    def shown(self) -> Iterator[None]:
        from rich.live import Live

        live = Live(
            console=self._console,
            get_renderable=self._drawn,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=self._is_stderr,
        )
        with live if self.is_live else nullcontext():
            yield

    def started(self, label: str) -> None:
        self._started[label] = time.monotonic()

    def ended(self, label: str) -> float | None:
        """Gives the seconds that it took, if it had started."""
        self._doing.pop(label, None)
        return None if (started := self._started.pop(label, None)) is None else time.monotonic() - started

    def note(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)

    def lines(self, label: str, output: bytes) -> None:
        for line in output.splitlines():
            before, mark, doing = line.decode(errors="replace").partition(MARK)
            if mark:
                self._doing[label] = doing
            if before or not mark:
                self.line(label, before.rstrip())

    def line(self, label: str, text: str) -> None:
        self.note(text)

    def _drawn(self) -> "RenderableType":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        now, running = time.monotonic(), [*self._started.copy().items()]
        rows: list[RenderableType] = []
        for label, started in running[:MOST_ROWS]:
            row = Text.assemble(
                str(self._spinner.render(now)),
                f" {label}  {now - started:.0f} s  ",
                (self._doing.get(label, ""), "dim"),
            )
            row.truncate(self._console.width - 1, overflow="ellipsis")
            rows.append(row)
        if running[MOST_ROWS:]:
            rows.append(Text(f"  and {len(running) - MOST_ROWS} more"))
        if self.total:
            whole = Table.grid(padding=(0, 1))
            whole.add_row(
                ProgressBar(self.total, self.done, width=20),
                f"{self.done} of {self.total} stages, {now - self.began:.0f} s",
            )
            rows.append(whole)
        return Group(*rows)


@contextmanager
def status_line(label: str) -> Iterator[None]:
    """Around one long piece of work. What this process and its children write to standard error goes through it."""
    if WATCHED in os.environ or not is_terminal():
        yield
        return
    with os.fdopen(os.dup(2), "w", errors="replace") as terminal:
        display, (far_end, near_end) = Display(file=terminal), os.pipe()

        def follow() -> None:
            with os.fdopen(far_end, "rb") as output:
                for line in output:
                    display.lines(label, line)

        display.started(label)
        (reader := threading.Thread(target=follow, daemon=True)).start()
        os.dup2(near_end, 2)
        os.close(near_end)
        os.environ[WATCHED] = "1"
        with display.shown():
            try:
                yield
            finally:
                del os.environ[WATCHED]
                os.dup2(terminal.fileno(), 2)
                # A child that was left running may hold the pipe open.
                reader.join(5)
