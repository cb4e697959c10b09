"""The step that times an artifact's body, without a head or a tail, beside the same in float32 in the same runtime.

The target's predictor names its `runtime`, and can `repeat` its last prediction without copying any array.
"""

from stages.lib.convert.saving import checks_folder
from stages.lib.convert.timing import interleaved_medians, speed_figures
from stages.lib.declare.plugins import target_module
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job


def main(job: Job) -> None:
    precision, checks = job.settings["precision"], checks_folder(job)
    folders = [job.artifact_folder] if precision == "fp32" else [job.artifact_folder, checks / "float"]
    load = target_module(job.section, "predictor").PREDICTOR
    predictors = [load(folder, read_json(folder / "provenance.json")) for folder in folders]
    for predictor in predictors:
        predictor.predict(SampleStore(checks).read("inputs", 0))
    medians = interleaved_medians(*(predictor.repeat for predictor in predictors))
    speed = speed_figures(medians[0], medians[-1]) | {"timed_in": predictors[0].runtime}
    where = f"in {speed['timed_in']} on {speed['cpu']}"
    say(f"{job.name}: {speed['latency_ms']} ms, float {speed['float_latency_ms']} ms, {speed['speedup']}x, {where}")
    if precision == "int8" and speed["speedup"] < 1:
        speed["speed_warning"] = f"slower than float {where} ({speed['speedup']:g}x)."
        warn(f"{job.name}: {speed['speed_warning']}")
    write_json(job.out_file(f"metrics/{job.name}.speed.json"), speed)
