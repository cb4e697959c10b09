"""`litert`, second step: writes the files, checks each against the source in LiteRT, and runs Vela."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stages.lib.core.console import say
from stages.lib.core.errors import UserError, listing
from stages.lib.core.files import write_json
from stages.lib.core.job import Job, run
from stages.lib.core.provenance import write_provenance
from stages.lib.scoring.parity import Parity
from stages.lib.scoring.store import SampleStore
from stages.targets.litert.flatbuffer import nodes_by_tensor, serialize
from stages.targets.litert.handoff import Handoff
from stages.targets.litert.predictor import MODEL, LitertPredictor
from stages.targets.litert.program import Program
from stages.targets.litert.settings import LitertSettings
from stages.targets.litert.vela import compile_for_npu


def main(job: Job) -> None:
    settings, handoff, parity = LitertSettings.of(job), Handoff.load(job.work), Parity(job.work)
    folder, checks = job.out_folder(job.artifact_folder), job.out_folder(f"build/litert/{job.name}")
    if settings.precision != "fp32":
        with _saved(handoff.plain, checks / "float") as predictor:
            parity.require_same("the float32 conversion", predictor.predict)
        write_json(checks / "float" / "provenance.json", predictor.provenance)
    if handoff.rewritten is not None:
        with _saved(handoff.rewritten, job.work / "rewritten") as predictor:
            parity.require_same("the graph that was quantized", predictor.predict)
    with _saved(handoff.artifact, folder) as predictor:
        if settings.precision == "fp32":
            parity.require_same(MODEL, predictor.predict)
        else:
            parity.require_close(MODEL, predictor.predict, settings.advice)
        left, total = predictor.outside_xnnpack(), len(handoff.artifact.operators)
    kinds = listing(f"{code} ({count})" for code, count in left.most_common())
    rest = f" LiteRT's own kernels run {kinds}." if left else ""
    say(f"{job.name}: XNNPACK takes {total - left.total()} of {total} operators.{rest}")
    parity.save(checks / "parity.json")
    SampleStore(checks).write("inputs", 0, parity.inputs())

    npu = compile_for_npu(job, settings, folder, nodes_by_tensor(handoff.artifact)) if settings.npu else None
    calibrated = settings.precision == "int8"
    write_provenance(job, folder, calibrated=calibrated, cut=handoff.cut, tensors=handoff.artifact.describe(), npu=npu)


@contextmanager
def _saved(program: Program, folder: Path) -> Iterator[LitertPredictor]:
    folder.mkdir(exist_ok=True)
    (folder / MODEL).write_bytes(serialize(program))
    try:
        yield LitertPredictor(folder, {"tensors": program.describe()})
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise UserError(f"LiteRT cannot run the converted model: {reason} Cut before that operator.") from None


if __name__ == "__main__":
    run(main)
