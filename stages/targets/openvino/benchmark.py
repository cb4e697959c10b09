"""benchmark-openvino@NAME"""

from stages.lib.convert.benchmark import benchmark
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, Predictor
from stages.targets.openvino.predictor import OpenvinoPredictor

PROFILED_RUNS = 20


def main(job: Job) -> None:
    benchmark(job, operator_times)


def operator_times(predictor: Predictor, inputs: Arrays) -> list[tuple[str, float]]:
    """The nodes as OpenVINO runs them, after its own fusions, each with its mean time."""
    options = {**predictor.provenance.get("options", {}), "PERF_COUNT": "YES"}
    counting = OpenvinoPredictor(predictor.folder, {**predictor.provenance, "options": options})
    for _ in range(PROFILED_RUNS):
        counting.predict(inputs)
    nodes = (node.get_rt_info() for node in counting.compiled.get_runtime_model().get_ops())
    rows = ((each["layerType"].astype(str), each["execTimeMcs"].astype(str)) for each in nodes)
    return [(operator, float(taken)) for operator, taken in rows if taken != "not_executed"]
