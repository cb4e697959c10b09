"""How long an artifact takes beside its float source, and on which CPU.

`benchmark` is for a target with a runtime of its own. It times the body, without a head or a tail, beside the same
in float32. The target's predictor names its `runtime`, and can `repeat` its last prediction without copying any array.
"""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stages.lib.convert.proof import checks_folder
from stages.lib.declare.notices import speed_notices
from stages.lib.declare.plugins import target_module
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, Predictor

# Each pair is a number of rounds and a number of seconds: timing stops once any pair has been reached in full.
ENOUGH = ((5, 6.0), (30, 0.5), (500, 0.0))


Profiler = Callable[[Predictor, Arrays], Iterable[tuple[str, float]]]
"""Gives each node's operator and its time."""


def benchmark(job: Job, profile: Profiler) -> None:
    precision, checks = job.settings["precision"], checks_folder(job)
    folders = [job.artifact_folder] if precision == "fp32" else [job.artifact_folder, checks / "float"]
    load = target_module(job.section, "predictor").PREDICTOR
    predictors = [load(folder, read_json(folder / "provenance.json")) for folder in folders]
    inputs = SampleStore(checks).read("inputs", 0)
    for predictor in predictors:
        predictor.predict(inputs)
    medians = interleaved_medians(*(predictor.repeat for predictor in predictors))
    speed = speed_figures(medians[0], medians[-1]) | {"timed_in": predictors[0].runtime}
    where = f"in {speed['timed_in']} on {speed['cpu']}"
    say(f"{job.name}: {speed['latency_ms']} ms, float {speed['float_latency_ms']} ms, {speed['speedup']}x, {where}")
    if precision == "int8" and speed["speedup"] < 1:
        speed["slowest_ops"] = slowest_operators(profile(predictors[0], inputs))
    for notice in speed_notices(job.name, speed):
        warn(f"{job.name}: {notice.message}")
    write_json(job.out_file(f"metrics/{job.name}.speed.json"), speed)


def slowest_operators(times: Iterable[tuple[str, float]]) -> str:
    """Such as 'ConvInteger 81%, Mul 6%', from each node's operator and its time."""
    totals: dict[str, float] = {}
    for operator, taken in times:
        totals[operator] = totals.get(operator, 0) + taken
    slowest = sorted(totals, key=totals.__getitem__, reverse=True)[:3]
    return ", ".join(f"{operator} {totals[operator] / (sum(totals.values()) or 1):.0%}" for operator in slowest)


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


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*:\s*(.+)$", info.read_text() if info.is_file() else "", re.MULTILINE)
    name = named[1] if named else platform.processor() or platform.machine()
    return " ".join(re.sub(r"\((R|TM)\)|\b(CPU|Processor)\b", "", name).split())


def speed_figures(latency: float, float_latency: float) -> dict[str, Any]:
    """For metrics/NAME.speed.json, from seconds."""
    return {
        "latency_ms": float(f"{latency * 1000:.4g}"),
        "float_latency_ms": float(f"{float_latency * 1000:.4g}"),
        "speedup": float(f"{float_latency / latency:.3g}"),
        "cpu": cpu_name(),
    }
