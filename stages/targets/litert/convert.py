"""`litert`, first step: cuts, quantizes and converts the graph, and hands the programs to the litert toolchain."""

import pickle

from stages.lib.convert.conversion import Conversion
from stages.lib.convert.saving import Form
from stages.lib.declare.errors import listing
from stages.lib.step.console import warn
from stages.lib.step.job import Job
from stages.targets.litert.conversion import Converter
from stages.targets.litert.finish import with_half_weights
from stages.targets.litert.int8 import to_int8
from stages.targets.litert.program import PROGRAMS, Program
from stages.targets.litert.settings import LitertSettings


def main(job: Job) -> None:
    settings = LitertSettings.of(job)
    conversion, explanation = Conversion(job, settings), None
    layouts = {image["name"]: image["layout"] for image in conversion.prepared.interface["images"]}
    converter = Converter(conversion.prepared.model.graph, layouts, conversion.proof)
    plain = converter.to_float(conversion.parts.body)
    programs: dict[Form, Program] = {"float": plain, "artifact": plain}
    if settings.precision == "fp16":
        programs["artifact"], too_large = with_half_weights(plain)
        if too_large:
            warn(f"the weights of {listing(too_large)} do not fit float16, and are stored in float32.")
    elif settings.precision == "int8":
        programs["artifact"], programs["rewritten"], explanation = to_int8(
            plain, converter, conversion.quantize, conversion.calibration, settings.is_integer_only
        )
    conversion.hand_over(explanation)
    with (job.work / PROGRAMS).open("wb") as file:
        pickle.dump(programs, file)
