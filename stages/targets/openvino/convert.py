"""`openvino`, first step: cuts and quantizes the graph, and leaves ONNX files for the openvino toolchain."""

from functools import partial

from stages.lib.convert.conversion import Conversion
from stages.lib.convert.proof import AS_SIMULATED
from stages.lib.convert.reference import first_fault, runner
from stages.lib.graph import io
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.targets.openvino.backend import OPENVINO
from stages.targets.openvino.settings import OpenvinoSettings


def main(job: Job) -> None:
    settings = OpenvinoSettings.of(job)
    conversion, explanation = Conversion(job, settings), None
    io.save(conversion.parts.body, job.work / "float.onnx")
    if settings.precision == "int8":
        result = conversion.quantize(OPENVINO)
        io.save(result.float_model, job.work / "rewritten.onnx")
        finished = result.finished()
        blame = partial(first_fault, conversion.proof, AS_SIMULATED, result.finished)
        conversion.proof.require("the QDQ graph for OpenVINO", runner(finished), AS_SIMULATED, settings.advice, blame)
        io.save(finished, job.work / "artifact.onnx")
        explanation = result.explanation
    conversion.hand_over(explanation)
    write_json(job.work / "tensors.json", {"inputs": conversion.parts.inputs, "outputs": conversion.parts.outputs})
