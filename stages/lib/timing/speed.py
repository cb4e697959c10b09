"""metrics/NAME.speed.json, for an artifact that is timed beside float in a runtime of its own."""

from collections.abc import Callable

from stages.lib.core.console import say, warn
from stages.lib.core.files import write_json
from stages.lib.core.job import Job
from stages.lib.timing.cpu import cpu_name
from stages.lib.timing.timing import interleaved_medians

Call = Callable[[], object]


def write_speed(job: Job, artifact: Call, source: Call | None, runtime: str, should_gain: bool) -> None:
    """Without a `source`, the artifact is the float model itself."""
    medians = interleaved_medians(*filter(None, (artifact, source)))
    latency, float_latency = medians[0], medians[-1]
    speedup, cpu = float(f"{float_latency / latency:.3g}"), cpu_name()
    speed = {
        "latency_ms": float(f"{latency * 1000:.4g}"),
        "float_latency_ms": float(f"{float_latency * 1000:.4g}"),
        "speedup": speedup,
        "cpu": cpu,
        "timed_in": runtime,
    }
    say(
        f"{job.name}: {speed['latency_ms']} ms, float {speed['float_latency_ms']} ms, {speedup}x, in {runtime} on {cpu}"
    )
    if should_gain and speedup < 1:
        speed["speed_warning"] = f"slower than float in {runtime} on {cpu} ({speedup:g}x)."
        warn(f"{job.name}: {speed['speed_warning']}")
    write_json(job.out_file(f"metrics/{job.name}.speed.json"), speed)
