"""A QDQ model as the source: its scales and integers reach the artifacts of all three runtimes."""

import contextlib

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from stages.lib.declare.errors import UserError
from stages.lib.samples.samples import Samples
from stages.lib.step.job import Job
from tests.coreml.building import run_stage
from tests.quantize.networks import mobile, shuffle
from tests.support.converted import SECTIONS
from tests.support.models import classifier, parse, prepared
from tests.support.zoo import add_zoo_model

pytestmark = pytest.mark.pipeline

UNSIGNED = {"activation_type": quantization.QuantType.QUInt8}


def build_from_qdq(project, model, **options):
    """ONNX Runtime's quantizer writes the source from the float `model`, an entry of `models`."""
    targets = {section: {section: {"model": "m"}} for section in SECTIONS}
    project.write_params({"models": {"m": model}, **targets})
    project.run_stages("plan@m", "prepare@m")
    with contextlib.chdir(project.root):
        job = Job.load(project.root / "build/config/quantize/quantize.json", project.root.parent)
        feeds = iter([sample.feeds for sample in Samples.of(job, "calibration")])

        class Reader(quantization.CalibrationDataReader):
            def get_next(self):
                return next(feeds, None)

        quantization.quantize_static(job.graph_folder / "model.onnx", "data/qdq.onnx", Reader(), **options)
    project.write_params({"models": {"m": model | {"onnx": "data/qdq.onnx"}}, **targets})
    project.run_stages("plan@m", "prepare@m", "calibrate@m")
    for section, evaluate in SECTIONS.items():
        run_stage(project, f"{section}@{section}")
        run_stage(project, f"{evaluate}@{section}")
    return {section: project.read_json(f"artifacts/{section}/layers.json")["source"] for section in SECTIONS}


def tiny(project, model):
    return {"onnx": project.add_model("data/m.onnx", model), "images": project.add_images("data/images", 20)}


def arrays(path):
    return [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]


@pytest.mark.parametrize("options", [UNSIGNED | {"per_channel": True}, {}])
def test_the_sources_scales_and_integers_are_in_every_saved_file(project, options):
    found = build_from_qdq(project, tiny(project, classifier(classes=20)), reduce_range=True, **options)
    source = arrays(project.root / "data/qdq.onnx")
    pairs = [node for node in onnx.load(project.root / "data/qdq.onnx").graph.node if node.op_type == "QuantizeLinear"]
    named = {each.name: each for each in onnx.load(project.root / "data/qdq.onnx").graph.initializer}
    scales = [onnx.numpy_helper.to_array(named[node.input[1]]) for node in pairs]
    second = next(each for each in source if each.shape == (16, 8, 3, 3))
    for section, file, order in (
        ("quantize", "onnx", None),
        ("litert", "tflite", (0, 2, 3, 1)),
        ("openvino", "bin", None),
    ):
        content = (project.root / f"artifacts/{section}/model.{file}").read_bytes()
        assert second.transpose(order or range(4)).tobytes() in content, section
        assert section == "openvino" or all(each.tobytes() in content for each in scales[:3]), section
        assert found[section]["kept_weights"] == ["conv1", "conv2", "fc"] and not found[section]["changed"]
        assert project.metrics(section)["sqnr_db"] > 28


@pytest.mark.parametrize("network", [mobile, shuffle])
def test_whatever_a_runtime_cannot_keep_is_listed(project, network, capsys):
    found = build_from_qdq(
        project, tiny(project, network()), op_types_to_quantize=["Conv"], per_channel=True, **UNSIGNED
    )
    said = capsys.readouterr().err
    for section, each in found.items():
        assert each["kept"] and project.metrics(section)["sqnr_db"] > 18
        assert not each["calibrated"] or f"calibrated {len(each['calibrated'])} tensor(s)" in said
        assert all(row["change"] in said for row in each["changed"] if "node" in row)


def test_weights_that_are_rounded_in_the_graph_as_pytorch_exports_them_are_read():
    text = """g (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y) {
        a = QuantizeLinear(x, step, middle)  b = Cast <to = 2> (a)  c = DequantizeLinear(b, step, middle)
        d = QuantizeLinear <axis = 0> (w, steps, zeros)  e = DequantizeLinear <axis = 0> (d, steps, zeros)
        [conv] y = Conv(c, e) }"""
    steps = np.array([0.01, 0.02, 0.03, 0.04], "f4")
    constants = {"step": np.float32(0.02), "middle": np.uint8(100), "steps": steps, "zeros": np.zeros(4, "i1")}
    scales = prepared(parse(text, w=(4, 3, 1, 1), **constants)).scales
    assert scales["weights"] == {"conv": steps.tolist()}
    assert list(scales["tensors"].values()) == [[np.float32(0.02), 100]]


def test_a_source_that_computes_on_integers_is_refused(project):
    options = {"quant_format": quantization.QuantFormat.QOperator, **UNSIGNED}
    with pytest.raises(UserError, match=r"(?s)QLinear.*`from`"):
        build_from_qdq(project, tiny(project, classifier()), **options)


@pytest.mark.zoo
@pytest.mark.accuracy
def test_a_real_model_keeps_the_score_that_its_quantized_source_has(project):
    model = add_zoo_model(project, "efficientnet_lite0_224", samples=16, holdout_samples=150)
    found = build_from_qdq(project, model, per_channel=True, **UNSIGNED)
    for section, each in found.items():
        print(section, metrics := project.metrics(section), {key: len(value) for key, value in each.items()})
        assert len(each["kept"]) > 45 and not each["calibrated"]
        assert metrics["top1"] > metrics["float_top1"] - 2.5 > 78
