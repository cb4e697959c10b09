"""Where the SDK, or Hailo's ONNX Runtime, takes less than ONNX allows. The stand-in refuses the same."""

import numpy as np
import onnx
import pytest

from stages.lib.declare.errors import UserError
from stages.targets.hailo import export
from tests.hailo import graphs
from tests.hailo.harness import STAGES, build, provenance, seen_by_sdk, set_up
from tests.support.inputs import add_pairs, four_channels, stereo
from tests.support.models import parse

pytestmark = pytest.mark.usefixtures("sdk")

DYNAMO_FORMS = [
    "y = Conv(a, down)",
    "y = ConvTranspose <strides = [2, 2]> (a, up)",
    'y = Resize <mode = "linear", axes = [2, 3]> (a, "", "", sizes)',
    "y, rest = Split <axis = 1, num_outputs = 2> (a)",
    "y = Reshape <allowzero = 1> (a, shape)",
]


def dynamo_export(text):
    weights = {"w": (5, 3, 1, 1), "up": (5, 2, 2, 2), "down": (2, 5, 3, 3)}
    weights |= {"sizes": np.int64([16, 12]), "shape": np.int64([1, 10, 4, -1])}
    nodes = f"a = Conv <kernel_shape = [1, 1]> (image, w) {text}"
    return parse(f"g (float[1, 3, 8, 8] image) => (float[1, c, h, w] y) {{ {nodes} }}", opset=18, **weights)


@pytest.mark.parametrize("text", DYNAMO_FORMS)
def test_the_dynamo_exporters_forms_are_rewritten_for_the_parser(project, monkeypatch, text):
    build(project, dynamo_export(text), cut=None)
    assert project.metrics("t")["sqnr_db"] > 30
    monkeypatch.setattr(export, "use_older_forms", lambda editor: None)
    with pytest.raises(UserError, match="cannot read this form"):
        project.run_stages("hailo-parse@t")


def test_fractional_anchors_are_rounded_with_a_warning(project, capfd):
    nms = {"meta_arch": "yolov5", "anchors": [[6.4, 8, 11.6, 0.3], [16, 30, 28, 20]]}
    build(project, graphs.yolov5(), {"task": {"type": "detection", "format": "yolov5"}}, "hailo-optimize", nms=nms)

    decoder = seen_by_sdk(project)["script"]["nms"]["bbox_decoders"][0]
    assert (decoder["w"], decoder["h"]) == ([6, 12], [8, 1])
    assert "are rounded to [[6, 8, 12, 1], [16, 30, 28, 20]]" in capfd.readouterr().err


def test_the_batch_size_reaches_adaround(project):
    set_up(project, graphs.cubes(), images=1, optimization_level=3, batch_size=2)
    first = project.root / "data/images/0000.png"
    for index in range(255):
        first.with_name(f"copy{index}.png").write_bytes(first.read_bytes() + bytes([index]))
    project.run_stages(*STAGES[:4])
    assert seen_by_sdk(project)["script"]["adaround"] == {"policy": "enabled", "batch_size": 2}


@pytest.mark.parametrize(
    ("own", "expected"), [("", "disabled"), ("allocator_param(width_splitter_defuse=enabled)", "enabled")]
)
def test_yolov8_nms_gets_the_model_zoos_allocator_setting_unless_the_user_has_one(project, own, expected):
    (project.root / "data/own.alls").write_text(f"set_seed(seed=5)\n{own}")
    model, target = {"task": {"type": "detection", "format": "yolov8"}}, {"nms": {"meta_arch": "yolov8"}, "cut": None}
    build(project, graphs.raw_heads({"cls": 3, "box": 64}), model, "hailo-compile", script="data/own.alls", **target)

    assert (project.root / "artifacts/t/model.alls").read_text().count("width_splitter_defuse") == 1
    assert seen_by_sdk(project)["script"].items() >= {"width_splitter_defuse": expected, "seed": 5}.items()


@pytest.mark.parametrize("names", [("first", "second"), ("output0", "output1")])
def test_a_hailo_onnx_with_several_outputs_has_the_sources_names_and_shapes(project, names):
    source = parse(
        f"""g (float[1, 3, 8, 8] image) => (float[1, 4, 8, 8] {names[0]}, float[1, 4, 8, 8] {names[1]}) {{
            {names[0]} = Conv(image, w1)
            {names[1]} = Conv(image, w2)
        }}""",
        w1=(4, 3, 1, 1),
        w2=(4, 3, 1, 1),
    )
    build(project, source, until="hailo-compile", hailo_onnx=True)

    graph = onnx.load(project.root / "artifacts/t/model.onnx").graph
    assert list(graph.output) == list(source.graph.output)
    (chip,) = graph.node
    streams = next(each.strings for each in chip.attribute if each.name == "sorted_output_names")
    assert dict(zip(chip.output, streams, strict=True)) == {names[0]: b"t/conv1", names[1]: b"t/conv2"}


def test_a_hailo_onnx_with_several_chip_inputs_is_refused_before_compiling(project):
    with pytest.raises(UserError, match="only networks with one input, and the chip has 2"):
        build(project, graphs.self_normalizing(), cut={"inputs": "auto"}, hailo_onnx=True)


def test_each_image_input_is_normalized_on_the_chip(project):
    folders = add_pairs(project)
    build(project, stereo(), {"images": folders, "holdout": folders}, images=0)
    assert provenance(project)["pixel_inputs"] == ["left", "right"]
    assert project.metrics("t")["sqnr_db"] > 30


def test_a_fourth_channel_is_normalized_on_the_chip(project):
    build(project, four_channels(), {"preprocess": {"color": "rgba"}})
    assert provenance(project)["hailo"]["normalization"]["std"] == [255] * 4
    assert project.metrics("t")["sqnr_db"] > 30


def test_provenance_lists_the_lock_of_the_python_that_ran(project, monkeypatch):
    for version, pin in (("", "1.0"), ("-3.11", "2.0")):
        (project.root / f"docker/hailo8/requirements{version}.txt").write_text(f"matplotlib=={pin}\n")
    for python, pin in (("3.10", "1.0"), ("3.11", "2.0")):
        monkeypatch.setattr("stages.lib.step.provenance.PYTHON", python)
        build(project, graphs.cubes(), until="hailo-compile")
        assert provenance(project)["toolchains"]["hailo8"]["packages"] == {"matplotlib": pin}
