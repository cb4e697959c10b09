"""`litert`, second step: writes the files, proves each in LiteRT, and runs Vela."""

import pickle
from dataclasses import replace
from pathlib import Path

from stages.lib.convert.compare import ROUNDED
from stages.lib.convert.proof import AS_SIMULATED
from stages.lib.convert.saving import Form, save_and_prove
from stages.lib.declare.errors import UserError, listing
from stages.lib.step.console import say
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import write_provenance
from stages.targets.litert.flatbuffer import nodes_by_tensor, serialize
from stages.targets.litert.predictor import MODEL, LitertPredictor
from stages.targets.litert.program import PROGRAMS, Program
from stages.targets.litert.settings import LitertSettings
from stages.targets.litert.vela import compile_for_npu

# The file also rounds tensors that the simulation leaves in float, so a larger error need not be a fault.
_ALL_ROUNDED = replace(AS_SIMULATED, tolerance=ROUNDED, beyond="warn")


def main(job: Job) -> None:
    settings, folder = LitertSettings.of(job), job.out_folder(job.artifact_folder)
    with (job.work / PROGRAMS).open("rb") as file:
        programs: dict[Form, Program] = pickle.load(file)

    def save(form: Form, folder: Path) -> LitertPredictor:
        (folder / MODEL).write_bytes(serialize(programs[form]))
        return LitertPredictor(folder, {"tensors": programs[form].describe()})

    try:
        predictor = save_and_prove(job, settings, save, _ALL_ROUNDED if settings.is_integer_only else AS_SIMULATED)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise UserError(f"LiteRT cannot run the converted model: {reason} Cut before that operator.") from None
    artifact, left = programs["artifact"], predictor.outside_xnnpack()
    kinds, total = listing(f"{code} ({count})" for code, count in left.most_common()), len(artifact.operators)
    rest = f" LiteRT's own kernels run {kinds}." if left else ""
    say(f"{job.name}: XNNPACK takes {total - left.total()} of {total} operators.{rest}")

    npu = compile_for_npu(job, settings, folder, nodes_by_tensor(artifact)) if settings.npu else None
    calibrated, cut = settings.precision == "int8", read_json(job.work / "cut.json")
    write_provenance(job, folder, calibrated=calibrated, cut=cut, tensors=artifact.describe(), npu=npu)
