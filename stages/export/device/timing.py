"""What `run.py --time` measures: the latency, the memory, and what this device is.

Latency is by the wall clock, which also counts the work of other threads and of an accelerator. The device's host name
is left out, since the record is committed.
"""

import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from stages.export.device.check import known_sample
from stages.export.device.model import Model
from stages.lib.samples.decode import decode_image, is_array_file

WARM_UP_RUNS, WARM_UP_SECONDS = 3, 0.3
# The artifact and float take turns, so that a device that heats up slows both. A turn is several runs long, and its
# first is not counted, because the other runtime's threads spin for a while after their work is done.
TURNS = 5
RUNS_IN_A_TURN, SECONDS_IN_A_TURN, FEWEST_IN_A_TURN = 20, 1.0, 2

Call = Callable[[], object]


def measure(model: Model, runs: int | None = None) -> dict[str, Any]:
    """The latency is of head, body and tail together. `runs` fixes how often each is timed."""
    sample, twin = known_sample(model), model.manifest["float"]
    pixels = model.pixels(sample)
    calls: list[Call] = [lambda: model.network.run(sample.feeds, pixels)]
    _warm_up(calls[0])
    peak = peak_memory_bytes()
    with ExitStack() as held:
        if twin:
            source = model.network.in_float(model.folder / twin["folder"], twin["is_body"])
            held.enter_context(source.predictor)
            source_pixels = model.processing.pixels(sample, source.predictor.provenance)
            calls.append(lambda: source.run(sample.feeds, source_pixels))
            _warm_up(calls[1])
        times = _take_turns(calls, runs)
    whole = _from_frames(model)
    _warm_up(whole)
    frame = _milliseconds(np.median(_take_turns([whole], runs)[0]))
    low, median, high = map(_milliseconds, np.percentile(times[0], [10, 50, 90]))
    figures: dict[str, Any] = {"latency_ms": median, "latency_p10_ms": low, "latency_p90_ms": high}
    figures |= {"frame_ms": frame, "fps": float(f"{1000 / frame:.4g}")}
    if twin:
        float_median = _milliseconds(np.median(times[1]))
        figures |= {"float_latency_ms": float_median, "speedup": float(f"{float_median / median:.3g}")}
        figures["float_runtime"] = runtime_name(twin["runtime"])
    figures |= {"peak_memory_bytes": peak} if peak else {}
    return figures | {"runs": len(times[0]), "threads": model.threads}


def _from_frames(model: Model) -> Call:
    """All that a call of the model does with the known image, once that is decoded. An array is read from its file."""
    known, preprocess = model.manifest["known"], model.manifest["preprocess"]["settings"]
    files = [model.folder / name for name in (known["input"], *known["paired"])]
    if is_array_file(known["input"]):
        return lambda: model(*files)
    frames = [decode_image(file.read_bytes(), False, preprocess["color"] in ("rgba", "bgra"), None) for file in files]
    return lambda: model(*frames)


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


def device_name() -> str:
    """A board's model, such as 'Raspberry Pi 5 Model B Rev 1.0', or else its processor's."""
    if sys.platform == "darwin":
        name = subprocess.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True).stdout
        return name.decode().strip() or platform.machine()
    board = _text("/proc/device-tree/model").strip("\0 \n")
    named = re.search(r"^model name\s*:\s*(.+)$", _text("/proc/cpuinfo"), re.MULTILINE)
    return board or (" ".join(named[1].split()) if named else platform.machine())


def processor() -> dict[str, str]:
    """ARM's cores have numbers in place of a name, and without them all servers would look alike."""
    cores = re.findall(r"^CPU implementer\s*:\s*(\w+).*?^CPU part\s*:\s*(\w+)", _text("/proc/cpuinfo"), re.M | re.S)
    return {"processor": " ".join(sorted({":".join(core) for core in cores}))} if cores else {}


def system_name() -> str:
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    return f"{system} {platform.machine()}, Python {platform.python_version()}"


def runtime_name(runtime: Mapping[str, Any]) -> str:
    """Each of the runtime's packages, with the version that is installed here."""
    return ", ".join(f"{package} {_version(package)}" for package in runtime["packages"]) or str(runtime["name"])


def peak_memory_bytes() -> int | None:
    """Of this whole process so far. Linux's getrusage would also count the process that started it."""
    if found := re.search(r"^VmHWM:\s*(\d+) kB", _text("/proc/self/status"), re.MULTILINE):
        return int(found[1]) * 1024
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "of an unknown version"


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
