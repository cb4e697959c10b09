"""Messages and progress, on standard error."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
# The host sets this variable where it draws a live view, and shows there the latest line that starts with the mark.
WATCHED, MARK = "EDGEKILN_WATCHED", "\x1f"
WATCHED_SECONDS, FIRST_LOG_SECONDS, LONGEST_LOG_SECONDS = 0.25, 30, 300
_RECORDS: list[list[str]] = []


def say(message: str) -> None:
    """In one write, so that lines from two threads do not mix."""
    print(f"{message}\n", end="", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")
    for record in _RECORDS:
        record.append(message)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """What is warned of meanwhile, for a stage that stores it beside the figures that it concerns."""
    _RECORDS.append([])
    try:
        yield _RECORDS[-1]
    finally:
        _RECORDS.pop()


def progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yields the items, and tells the host's live view how far they are. A log gets a line only in a long wait."""
    is_watched, started = WATCHED in os.environ, time.monotonic()
    due = 0.0 if is_watched else FIRST_LOG_SECONDS
    for done, item in enumerate(items, 1):
        yield item
        if done < total and (taken := time.monotonic() - started) >= due:
            due = taken + (WATCHED_SECONDS if is_watched else min(taken, LONGEST_LOG_SECONDS))
            left = "" if is_watched else f", about {taken / done * (total - done):.0f} s more of that"
            say(f"{MARK * is_watched}{label}: {done} of {total}{left}")
    if is_watched:
        say(MARK)
