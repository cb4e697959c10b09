"""Work in threads, with results in a fixed order and a bounded number in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Each worker holds one sample's activations, so more would cost memory for little time.
MAX_WORKERS = 8
MEMORY_BUDGET = 1_000_000_000


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_WORKERS)


def workers_within_budget(bytes_each: int, held: int = 0) -> int:
    """As many as fit in the budget beside what is `held`, and at least one. No result may depend on their number."""
    return max(1, min(worker_count(), (MEMORY_BUDGET - held) // max(bytes_each, 1)))


def ordered_map(function: Callable[[T], R], items: Iterable[T], workers: int | None = None) -> Iterator[R]:
    workers = workers or worker_count()
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
