"""fp16, and what `keep_fp32` keeps out of it."""

import numpy as np
import pytest
from onnx import TensorProto

from stages.lib.declare.errors import UserError
from tests.coreml.sketch import Sketch
from tests.coreml.toolchains import TOOLCHAINS, call

pytestmark = pytest.mark.pipeline


def root_mean_square():
    """The squares of values near 300 pass 65504."""
    g = Sketch()
    x = g("Tanh", g.input(4, 16))
    large = g("Mul", x, 300.0)
    g.out("Div", large, g("Sqrt", g("ReduceMean", g("Pow", large, 2.0), [1])))
    return g


def kept(built):
    return {row["type"]: row["reason"] for row in built["kept"]}


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_what_overflows_stays_in_fp32_and_the_rest_does_not(tmp_path, capsys, toolchain):
    g = root_mean_square()
    built = g.convert(tmp_path, precision="fp16", toolchain=toolchain)
    g.assert_same(built["results"], 5e-3)
    assert kept(built)["reduce_mean"] == "overflows fp16"
    assert "ReduceMean_3" in [row["node"] for row in built["kept"]]
    assert {("tanh", "fp16"), ("reduce_mean", "fp32")} <= set(built["ops"])
    assert "stay in fp32 (overflows fp16)" in capsys.readouterr().err


def test_an_overflow_that_is_left_in_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"fp16 is the cause\. Use `keep_fp32: auto`"):
        root_mean_square().convert(tmp_path, precision="fp16", keep_fp32=[])


def test_op_types_can_be_listed(tmp_path):
    g = root_mean_square()
    built = g.convert(tmp_path, precision="fp16", keep_fp32=["pow", "reduce_mean", "sqrt"])
    g.assert_same(built["results"], 5e-3)
    assert set(kept(built)) == {"pow", "reduce_mean", "sqrt"}


def test_noise_never_shapes_a_package(tmp_path, capsys):
    with pytest.raises(UserError, match="Give the model `images`"):
        root_mean_square().convert(tmp_path, precision="fp16", synthetic=True)
    assert "has no samples" in capsys.readouterr().err


def test_a_cancellation_is_mended_from_where_the_digits_are_lost(tmp_path):
    g = Sketch()
    x = g("Tanh", g.input(8, 8))
    g.out("Sub", g("Add", x, np.full(8, 1000, "f4")), np.full(8, 1000.25, "f4"))
    built = g.convert(tmp_path, precision="fp16")
    g.assert_same(built["results"], 2e-3)
    assert kept(built) == dict.fromkeys(("add", "sub"), "loses precision in fp16")


def test_an_underflow_is_mended(tmp_path):
    g = Sketch()
    small = g("Mul", g.input(4, 16), 1e-4)
    g.out("Div", small, g("ReduceL2", small, [1]))
    g.assert_same(g.convert(tmp_path, precision="fp16")["results"], 5e-3)


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_indices_stay_exact(tmp_path, toolchain):
    g = Sketch()
    scores = np.zeros((1, 70_000), "f4")
    scores[0, [69_999, 40_001, 2_049]] = [3, 2, 1]
    _, best = g("TopK", g.input(values=scores), [3], count=2)
    g.out("Mod", best, np.int64(80))
    g.out("Cast", g("Div", g("Cast", best, to=TensorProto.FLOAT), 3.0), to=TensorProto.INT64)
    g.out("Gather", np.arange(70_000, dtype="f4") % 100, best)
    g.assert_same(g.convert(tmp_path, precision="fp16", toolchain=toolchain)["results"], 0)


def test_a_plain_network_is_all_in_fp16(tmp_path):
    g = Sketch()
    g.out("Relu", g("Conv", g.input(1, 3, 8, 8), g.normal(4, 3, 3, 3)))
    built = g.convert(tmp_path, precision="fp16")
    assert built["ops"] == [("cast", "fp16"), ("conv", "fp16"), ("relu", "fp16"), ("cast", "fp32")]


def test_large_and_small_tensors_round_alike():
    values = np.random.default_rng(0).integers(0, 2**32, 200_000, "u4").view("f4")
    with np.errstate(over="ignore", invalid="ignore"):
        expected = values.astype("f2").astype("f4")
    for size in (100, len(values)):
        np.testing.assert_array_equal(call("stages.targets.coreml.interpreter:to_fp16", values[:size]), expected[:size])
