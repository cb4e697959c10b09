"""The steps that run in a runtime's own toolchain, with only numpy: saving and proving its files, and timing them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from stages.lib.convert.proof import AS_SIMULATED, HALF, SAME, Proof, Standard
from stages.lib.convert.timing import Call, interleaved_medians, speed_figures
from stages.lib.declare.target import PrecisionSettings
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, P

Form = Literal["float", "rewritten", "artifact"]
"""The body in float32; the graph that was quantized, still in float32; and what ships."""

_CONVERTER = "Please report this. A `cut` before the operator at fault gets past it."
_IN_FLOAT = "The same graph is right in float32, so the fault came with its integer operators."


def checks_folder(job: Job) -> Path:
    """It holds parity.json, and the float file and the sample that the artifact is timed with."""
    return Path("build", job.section, job.name)


def save_and_prove(
    job: Job, settings: PrecisionSettings, save: Callable[[Form, Path], P], int8: Standard = AS_SIMULATED
) -> P:
    """`save` writes one form into a folder, and loads it from there. Returns the artifact, loaded."""
    proof, checks = Proof.load(job.work), job.out_folder(checks_folder(job))
    if settings.precision != "fp32":
        plain = save("float", job.out_folder(checks_folder(job) / "float"))
        proof.require("the float32 conversion", plain.predict, SAME, _CONVERTER)
        write_json(checks / "float" / "provenance.json", plain.provenance)
        del plain
    if settings.precision == "int8":
        label = "the conversion of the graph that was quantized"
        proof.require(label, save("rewritten", job.work).predict, SAME, _CONVERTER)
    artifact = save("artifact", job.out_folder(job.artifact_folder))
    file, standard = artifact.files[0], {"fp32": SAME, "fp16": HALF, "int8": int8}[settings.precision]
    advice = _CONVERTER if standard is SAME else settings.advice
    proof.require(file, artifact.predict, standard, advice, lambda: _IN_FLOAT if standard.simulated else "")
    proof.publish(file, checks)
    SampleStore(checks).write("inputs", 0, proof.inputs[0])
    return artifact


def benchmark(job: Job, load: Callable[[Path, Any, Arrays], Call], runtime: str) -> None:
    """Times the body alone, beside the same in float32. `load` takes a folder, its provenance and the inputs."""
    precision, checks = job.settings["precision"], checks_folder(job)
    inputs = SampleStore(checks).read("inputs", 0)
    folders = [job.artifact_folder] if precision == "fp32" else [job.artifact_folder, checks / "float"]
    medians = interleaved_medians(*(load(each, read_json(each / "provenance.json"), inputs) for each in folders))
    speed = speed_figures(medians[0], medians[-1])
    speed["timed_in"] = runtime
    where = f"in {runtime} on {speed['cpu']}"
    say(f"{job.name}: {speed['latency_ms']} ms, float {speed['float_latency_ms']} ms, {speed['speedup']}x, {where}")
    if precision == "int8" and speed["speedup"] < 1:
        speed["speed_warning"] = f"slower than float {where} ({speed['speedup']:g}x)."
        warn(f"{job.name}: {speed['speed_warning']}")
    write_json(job.out_file(f"metrics/{job.name}.speed.json"), speed)
