"""Latency by the wall clock, which also counts the work of other threads and of an accelerator."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from stages.export.device import machine
from stages.export.device.check import known_sample
from stages.export.device.model import Model

WARM_UP_RUNS, WARM_UP_SECONDS = 3, 0.3
# The artifact and float take turns, so that a device that heats up slows both. A turn is several runs long, and its
# first is not counted, because the other runtime's threads spin for a while after their work is done.
TURNS = 5
RUNS_IN_A_TURN, SECONDS_IN_A_TURN, FEWEST_IN_A_TURN = 20, 1.0, 2

Call = Callable[[], object]


def measure(model: Model, runs: int | None = None) -> dict[str, Any]:
    """Of head, body and tail together. `runs` fixes how often each is timed."""
    sample, twin = known_sample(model), model.manifest["float"]
    pixels = model.pixels(sample)
    calls: list[Call] = [lambda: model.network.run(sample.feeds, pixels)]
    _warm_up(calls[0])
    peak = machine.peak_memory_bytes()
    with ExitStack() as held:
        if twin:
            source = model.network.in_float(model.folder / twin["folder"], twin["is_body"])
            held.enter_context(source.predictor)
            source_pixels = model.processing.pixels(sample, source.predictor.provenance)
            calls.append(lambda: source.run(sample.feeds, source_pixels))
            _warm_up(calls[1])
        times = _take_turns(calls, runs)
    low, median, high = map(_milliseconds, np.percentile(times[0], [10, 50, 90]))
    figures: dict[str, Any] = {"latency_ms": median, "latency_p10_ms": low, "latency_p90_ms": high}
    if twin:
        float_median = _milliseconds(np.median(times[1]))
        figures |= {"float_latency_ms": float_median, "speedup": float(f"{float_median / median:.3g}")}
        figures["float_runtime"] = machine.runtime_name(twin["runtime"])
    figures |= {"peak_memory_bytes": peak} if peak else {}
    return figures | {"runs": len(times[0]), "threads": model.threads}


def _warm_up(call: Call) -> None:
    started, count = time.perf_counter(), 0
    while count < WARM_UP_RUNS or time.perf_counter() - started < WARM_UP_SECONDS:
        call()
        count += 1


def _take_turns(calls: list[Call], runs: int | None) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(min(TURNS, runs or TURNS)):
        count = len(range(turn, runs, TURNS)) if runs else RUNS_IN_A_TURN
        for call, taken in zip(calls, times, strict=True):
            call()
            started = time.perf_counter()
            for done in range(count):
                before = time.perf_counter()
                if not runs and done >= FEWEST_IN_A_TURN and before - started > SECONDS_IN_A_TURN:
                    break
                call()
                taken.append(time.perf_counter() - before)
    return times


def _milliseconds(seconds: float) -> float:
    return float(f"{seconds * 1000:.4g}")
