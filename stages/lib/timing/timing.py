"""How long a model takes, and where the time goes."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from stages.lib.core.files import read_json
from stages.lib.core.predictor import Arrays

# Each pair is a number of rounds and a number of seconds: timing stops once any pair has been reached in full.
ENOUGH = ((5, 6.0), (30, 0.5), (500, 0.0))
PROFILED_RUNS = 3


def interleaved_medians(*calls: Callable[[], object]) -> list[float]:
    """Seconds for each call. They take turns, so that whatever else the machine does slows them alike."""
    for call in calls:
        call()
    clock = _clock()
    times: list[list[float]] = [[] for _ in calls]
    started = time.perf_counter()
    while not any(len(times[0]) >= rounds and time.perf_counter() - started >= seconds for rounds, seconds in ENOUGH):
        for call, taken in zip(calls, times, strict=True):
            before = clock()
            call()
            taken.append(clock() - before)
    return [statistics.median(taken) for taken in times]


def _clock() -> Callable[[], float]:
    """This thread's CPU time, which leaves out waiting for a busy core. Some sandboxes count it in coarse ticks."""
    return time.thread_time if len({time.thread_time() for _ in range(20)}) > 10 else time.perf_counter


def slowest_operators(model: Path, values: Arrays, scratch: Path) -> str:
    """Such as 'ConvInteger 81%, Mul 6%': the operators as ONNX Runtime runs them, after its own fusions."""
    from stages.lib.graph.runtime import Session

    session = Session(model, profile=scratch / "profile")
    for _ in range(PROFILED_RUNS):
        session.run(values)
    fastest: dict[tuple[str, str], int] = {}
    for event in read_json(Path(session.ort.end_profiling())):
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            node = event["args"]["op_name"], event["name"]
            fastest[node] = min(event["dur"], fastest.get(node, event["dur"]))
    totals: Counter[str] = Counter()
    for (operator, _), microseconds in fastest.items():
        totals[operator] += microseconds
    return ", ".join(f"{operator} {taken / max(1, totals.total()):.0%}" for operator, taken in totals.most_common(3))
