"""`openvino`, first step: cuts and quantizes the graph, and leaves ONNX files for the openvino toolchain."""

from functools import partial

import onnx_ir as ir

from stages.lib.convert.conversion import Conversion
from stages.lib.convert.proof import AS_SIMULATED, Form
from stages.lib.convert.reference import first_fault, runner
from stages.lib.graph import io
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.targets.openvino.backend import OPENVINO
from stages.targets.openvino.settings import OpenvinoSettings


def main(job: Job) -> None:
    settings = OpenvinoSettings.of(job)
    conversion, explanation = Conversion(job, settings), None

    def save(model: ir.Model, form: Form) -> None:
        io.save(wrapped := conversion.pixels.added_to(model.clone()), job.work / f"{form}.onnx")
        if conversion.decoder and form != "rewritten":
            io.save(conversion.decoder.added_to(wrapped), job.work / f"{form}-decoded.onnx")

    save(conversion.parts.body, "float")
    if settings.precision == "int8":
        result = conversion.quantize(OPENVINO)
        save(result.float_model, "rewritten")
        finished = result.finished()
        blame = partial(first_fault, conversion.proof, AS_SIMULATED, result.finished)
        conversion.proof.require("the QDQ graph for OpenVINO", runner(finished), AS_SIMULATED, settings.advice, blame)
        save(finished, "artifact")
        explanation = result.explanation
    conversion.hand_over(explanation)
    write_json(job.work / "tensors.json", {"inputs": conversion.parts.inputs, "outputs": conversion.parts.outputs})
