"""Every op, over its attributes, through each converter to a saved package, against ONNX Runtime."""

import pytest
from packaging.version import Version

from stages.lib.declare.errors import UserError
from stages.targets.coreml.rules import OPS
from tests.coreml.families import FAMILIES
from tests.coreml.sketch import SETTINGS
from tests.coreml.toolchains import TOOLCHAINS, call

pytestmark = pytest.mark.pipeline

# The patches leave every version of an op in much the same form, so the rest can wait for `make test-slow`.
USUAL = {"resize-18", "grid_sample-20", "pad_split_reshape-19", "reductions-18", "windows-25", "elementwise-24"}
USUAL |= {"layout-25", "algebra-25", "integers", "many_axes", "odd_ends", "direct_only", "recurrent", "regions-16"}
USUAL |= {"inverses"}
OURS_IN_TORCH = {"resize-19", "grid_sample-16", "pad_split_reshape-18"}


def cases():
    for toolchain in TOOLCHAINS:
        for family in FAMILIES:
            quick = family in USUAL or (toolchain == "coreml-torch" and family in OURS_IN_TORCH)
            if toolchain == "coreml" or family != "direct_only":
                yield pytest.param(toolchain, family, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("toolchain", "family"), list(cases()))
def test_the_package_computes_what_onnx_runtime_does(tmp_path, toolchain, family):
    built = FAMILIES[family].convert(tmp_path, toolchain=toolchain)
    FAMILIES[family].assert_same(built["results"])
    assert list(built["checks"]) == [
        "the rewritten ONNX graph",
        *["the PyTorch module"] * (toolchain == "coreml-torch"),
        "the MIL program in fp32",
        "the saved package",
    ]


def test_onnx2torch_has_a_converter_for_every_version_of_every_op_that_is_promised():
    assert call("missing_converters", OPS["coreml-torch"], toolchain="coreml-torch") == []


def test_an_old_converter_serves_a_new_version_only_where_the_change_is_known():
    # `support` refuses a dilated average, and Cast's two concern only floats of 8 bits.
    known = {"AveragePool": ["dilations"], "Cast": ["round_mode", "saturate"]}
    assert call("changes_since_onnx2torch", toolchain="coreml-torch") == known


def test_a_platform_with_no_coremltools_wheel_is_sent_to_a_container(tmp_path):
    FAMILIES["odd_ends"].stage(tmp_path)
    with pytest.raises(UserError, match="EDGEKILN_RUNTIME=docker"):
        call("convert_without_the_weight_library", tmp_path, SETTINGS)


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_numpy_stays_below_the_version_that_breaks_coremltools(toolchain):
    assert Version(call("importlib.metadata:version", "numpy", toolchain=toolchain)) < Version("2.4")
