"""Converts a generated model in memory, and runs the result in the real toolchain."""

from functools import partial
from types import SimpleNamespace

from stages.lib.graph.calibrator import Calibrator
from stages.lib.graph.difference import Difference
from stages.lib.graph.runtime import Session
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.quantize import quantize
from stages.lib.int8.recipe import Recipe
from stages.targets.litert.convert import Converter, to_int8
from tests.coreml.toolchains import call
from tests.quantize.building import Noise
from tests.support.models import prepared


def inside(function, *arguments):
    return call(f"tests.litert.inside:{function}", *arguments, toolchain="litert")


def converted(proto, precision="fp32", **recipe):
    """`precision` may also be `integer_only`."""
    source = prepared(proto).model
    samples, converter = Noise(source), Converter(source.graph, {})
    program = converter.to_float(source)
    if precision != "fp32":
        calibration = Calibration(samples, lambda: Calibrator(source).gather(samples))
        run_recipe = partial(quantize, source, Recipe(**recipe), calibration)
        program, _, _ = to_int8(program, converter, run_recipe, calibration, precision == "integer_only")
    codes = [operator.code for operator in program.operators]
    return SimpleNamespace(source=source, samples=list(samples), program=program, codes=codes)


def sqnr_db(result, xnnpack=True):
    """Of the worst output."""
    exact, differences = Session(result.source, optimize=False), {}
    for feeds, actual in zip(result.samples, inside("run", result.program, result.samples, xnnpack), strict=True):
        for name, expected in exact.run(feeds).items():
            differences.setdefault(name, Difference()).add(expected, actual[name])
    return min(difference.sqnr_db for difference in differences.values())
