"""Messages and progress, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_RECORDS: list[list[str]] = []


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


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


def progress(items: Iterable[T], total: int, label: str, every_seconds: float = 3.0) -> Iterator[T]:
    """Yields the items, with a line of progress now and then. Whole lines, so that logs stay readable."""
    started = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if done < total and now - shown >= every_seconds:
            shown = now
            say(f"{label}: {done}/{total}, about {(now - started) / done * (total - done):.0f} s left")
