"""A step imports only what it uses."""

import subprocess
import sys

from tests.support.project import REPOSITORY


def printed_by(code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY, text=True).split()


def test_sympy_is_imported_only_once_a_dimension_needs_it():
    code = """
import sys, stages.step
stages.step.defer_sympy()
import stages.plan.__main__, stages.prepare.__main__, stages.calibrate.__main__, stages.lib.scoring.evaluate
import onnx_ir as ir
ir.Shape(["batch", None, 3])
print("sympy" in sys.modules)
print((ir.SymbolicDim("max(n, 2)") // 2).evaluate({"n": 9}), sys.modules["sympy"].__name__)
import sympy.abc
"""
    assert printed_by(code) == ["False", "4", "sympy"]
