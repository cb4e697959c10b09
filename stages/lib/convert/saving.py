"""The step that saves a target's files and proves them, in the runtime's own toolchain and with only numpy."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from stages.lib.convert.proof import AS_SIMULATED, HALF, SAME, Proof, Run, Standard
from stages.lib.declare.target import PrecisionSettings
from stages.lib.scoring.store import SampleStore
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import P

Form = Literal["float", "rewritten", "artifact"]
"""The body in float32; the graph that was quantized, still in float32; and what ships."""
IsRight = Callable[[Run], bool]

_CONVERTER = "Please report this. A `cut` before the operator at fault gets past it."


def checks_folder(job: Job) -> Path:
    """It holds parity.json, and the float file and the sample that the artifact is timed with."""
    return Path("build", job.section, job.name)


def save_and_prove(
    job: Job,
    settings: PrecisionSettings,
    proof: Proof,
    save: Callable[[Form, Path], P],
    blame: Callable[[Form, IsRight], str],
) -> P:
    """Returns the artifact, loaded.

    `save` writes one form into a folder, and loads it from there. If that is wrong, `blame` says where the fault arose.
    """

    def proven(form: Form, folder: Path, label: str = "", standard: Standard = SAME) -> P:
        loaded, advice = save(form, folder), _CONVERTER if standard is SAME else settings.advice
        culprit = partial(blame, form, partial(proof.passes, standard=standard))
        proof.require(label or loaded.files[0], loaded.predict, standard, advice, culprit)
        return loaded

    checks = job.out_folder(checks_folder(job))
    if settings.precision != "fp32":
        folder = job.out_folder(checks_folder(job) / "float")
        write_json(folder / "provenance.json", proven("float", folder, "the float32 conversion").provenance)
    if settings.precision == "int8":
        proven("rewritten", job.work, "the conversion of the graph that was quantized")
    standard = {"fp32": SAME, "fp16": HALF, "int8": AS_SIMULATED}[settings.precision]
    artifact = proven("artifact", job.out_folder(job.artifact_folder), standard=standard)
    proof.publish(artifact.files[0], checks)
    SampleStore(checks).write("inputs", 0, proof.inputs[0])
    return artifact
