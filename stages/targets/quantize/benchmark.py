from typing import Any

from stages.lib.core.console import say, warn
from stages.lib.core.files import read_json, write_json
from stages.lib.core.job import Job, run
from stages.lib.core.notices import speed_notices
from stages.lib.graph.chain import Chain
from stages.lib.graph.io import load
from stages.lib.graph.probes import probe_feeds
from stages.lib.graph.runtime import Session
from stages.lib.graph.saturation import can_saturate
from stages.lib.timing.cpu import cpu_name, int8_kernels_saturate
from stages.lib.timing.timing import interleaved_medians, slowest_operators
from stages.targets.quantize.optimizer_check import MOST_SAMPLES, gross_difference


def main(job: Job) -> None:
    """With a cut, head and tail are timed with the body: the float model does their work too."""
    path = job.artifact_folder / "model.onnx"
    interface = read_json(job.graph_folder / "interface.json")
    feeds = probe_feeds(interface)
    source, chain, body = Session(job.graph_folder / "model.onnx"), Chain.load(job.artifact_folder), Session(path)
    latency, float_latency = interleaved_medians(lambda: chain.run(body, feeds), lambda: source.run(feeds))
    speed: dict[str, Any] = {
        "latency_ms": float(f"{latency * 1000:.4g}"),
        "float_latency_ms": float(f"{float_latency * 1000:.4g}"),
        "speedup": float(f"{float_latency / latency:.3g}"),
        "cpu": cpu_name(),
    }
    if speed["speedup"] < 1:
        speed["slowest_ops"] = slowest_operators(path, chain.before(feeds), job.work)
    model = load(path)
    if int8_kernels_saturate() and can_saturate(model):
        speed["int8_saturates"] = True
    probes = (chain.before(probe_feeds(interface, seed)) for seed in range(MOST_SAMPLES))
    if found := gross_difference(model, load(job.graph_folder / "model.onnx"), probes):
        speed["optimizer_changes"], speed["optimizer_sqnr_db"] = found
    write_json(job.out_file(f"metrics/{job.name}.speed.json"), speed)
    say(f"{job.name}: {speed['latency_ms']} ms, float {speed['float_latency_ms']} ms, {speed['speedup']}x")
    for notice in speed_notices(job.name, speed):
        warn(f"{job.name}: {notice.message}")


if __name__ == "__main__":
    run(main)
