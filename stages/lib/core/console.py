"""Messages and progress, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def progress(items: Iterable[T], total: int, label: str, every_seconds: float = 3.0) -> Iterator[T]:
    """Yields the items, with a line of progress now and then. Whole lines, so that logs stay readable."""
    started = shown = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if done < total and now - shown >= every_seconds:
            shown = now
            say(f"{label}: {done}/{total}, about {(now - started) / done * (total - done):.0f} s left")
