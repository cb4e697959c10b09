"""Converts a generated model in memory, and runs the result in the real toolchain."""

from types import SimpleNamespace

from stages.lib.convert.proof import AS_SIMULATED
from stages.lib.convert.reference import reference, runner
from stages.lib.graph.difference import Difference
from stages.lib.graph.runtime import Session
from stages.lib.int8.quantize import quantize
from stages.lib.int8.recipe import Recipe
from stages.targets.litert.convert import Converter, to_int8
from tests.coreml.toolchains import call
from tests.quantize.building import calibrated
from tests.support.models import prepared


def inside(function, *arguments):
    return call(f"tests.litert.inside:{function}", *arguments, toolchain="litert")


def converted(proto, precision="fp32", **recipe):
    """`precision` may also be `integer_only`. An INT8 result has the `proof` that its file will be held to."""
    source = prepared(proto).model
    calibration, proof = calibrated(source), None
    program = Converter(source.graph, {}).to_float(source)

    def run_recipe(backend):
        result = quantize(source, Recipe(**recipe), calibration, backend)
        proof.simulated = [*map(runner(result.simulation), proof.inputs)]
        return result

    if precision != "fp32":
        proof = reference(source, calibration.samples, len(calibration.samples))
        converter = Converter(source.graph, {}, proof)
        program, _, _ = to_int8(program, converter, run_recipe, calibration, precision == "integer_only")
    codes = [operator.code for operator in program.operators]
    return SimpleNamespace(source=source, samples=list(calibration.samples), program=program, codes=codes, proof=proof)


def in_an_app(function, *arguments):
    return call(f"tests.litert.apps.inside:{function}", *arguments, toolchain="apps")


def run(program, samples, runtime="xnnpack"):
    """`runtime` may also be `builtin`, `2.14` or `micro`."""
    if runtime in ("xnnpack", "builtin"):
        return inside("run", program, samples, runtime == "xnnpack")
    given = inside("file_of", program), {"tensors": program.describe()}, samples
    if runtime == "micro":
        return call("stages.targets.litert.on_micro:run", *given, toolchain="litert-micro")
    return in_an_app("run", *given)


def passes_its_proof(result, runtime="xnnpack"):
    outputs = iter(run(result.program, result.proof.inputs, runtime))
    return result.proof.passes(lambda _: next(outputs), AS_SIMULATED)


def sqnr_db(result, runtime="xnnpack"):
    """Of the worst output."""
    exact, differences = Session(result.source, optimize=False), {}
    for feeds, actual in zip(result.samples, run(result.program, result.samples, runtime), strict=True):
        for name, expected in exact.run(feeds).items():
            differences.setdefault(name, Difference()).add(expected, actual[name])
    return min(difference.sqnr_db for difference in differences.values())
