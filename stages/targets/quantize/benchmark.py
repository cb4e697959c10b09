"""benchmark@NAME"""

from functools import partial
from pathlib import Path

from stages.lib.convert.benchmark import interleaved_medians, slowest_operators, speed_figures
from stages.lib.convert.proof import checks_folder
from stages.lib.declare.notices import speed_notices
from stages.lib.graph.interface import probe_feeds
from stages.lib.graph.io import load
from stages.lib.graph.runtime import Session
from stages.lib.graph.session import Chain
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays
from stages.targets.quantize.optimizer_check import MOST_SAMPLES, can_saturate, gross_difference, int8_kernels_saturate

PROFILED_RUNS = 3


def main(job: Job) -> None:
    """With a cut, head and tail are timed with the body: the float model does their work too."""
    path = job.artifact_folder / "model.onnx"
    interface = read_json(job.graph_folder / "interface.json")
    feeds, checks, chain = probe_feeds(interface), checks_folder(job), Chain.load(job.artifact_folder)
    values, body, is_wrapped = chain.before(feeds), Session(path), (checks / "float").is_dir()
    if is_wrapped:
        # On a real sample, since the time of NMS depends on how many boxes there are.
        values |= SampleStore(checks).read("inputs", 0)

        def run(session: Session) -> Arrays:
            return chain.after(chain.before(feeds), session.run(values))

        calls = partial(run, body), partial(run, Session(checks / "float/model.onnx"))
    else:
        calls = partial(chain.run, body, feeds), partial(Session(job.graph_folder / "model.onnx").run, feeds)
    latency, float_latency = interleaved_medians(*calls)
    speed = speed_figures(latency, float_latency)
    if speed["speedup"] < 1:
        speed["slowest_ops"] = slowest_operators(profile(path, values, job.work))
    model = load(path)
    if int8_kernels_saturate() and can_saturate(model):
        speed["int8_saturates"] = True
    probes = (chain.before(probe_feeds(interface, seed)) for seed in range(MOST_SAMPLES))
    if not is_wrapped and (found := gross_difference(model, load(job.graph_folder / "model.onnx"), probes)):
        speed["optimizer_changes"], speed["optimizer_sqnr_db"] = found
    write_json(job.out_file(f"metrics/{job.name}.speed.json"), speed)
    say(f"{job.name}: {speed['latency_ms']} ms, float {speed['float_latency_ms']} ms, {speed['speedup']}x")
    for notice in speed_notices(job.name, speed):
        warn(f"{job.name}: {notice.message}")


def profile(model: Path, values: Arrays, scratch: Path) -> list[tuple[str, float]]:
    """The operators as ONNX Runtime runs them, after its own fusions."""
    session = Session(model, profile=scratch / "profile")
    for _ in range(PROFILED_RUNS):
        session.run(values)
    fastest: dict[tuple[str, str], int] = {}
    for event in read_json(Path(session.ort.end_profiling())):
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            node = event["args"]["op_name"], event["name"]
            fastest[node] = min(event["dur"], fastest.get(node, event["dur"]))
    return [(operator, microseconds) for (operator, _), microseconds in fastest.items()]
