"""Runs inside the openvino toolchain."""

import importlib.metadata
import sys
import tempfile
from pathlib import Path

from stages.targets.openvino.benchmark import operator_times
from stages.targets.openvino.predictor import MODEL, OpenvinoPredictor, openvino
from stages.targets.openvino.save import write_ir


def run(onnx_bytes, tensors, samples):
    """The results, and the input type of each convolution and dense layer as the CPU device really runs it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "source.onnx").write_bytes(onnx_bytes)
        write_ir(Path(folder, "source.onnx"), Path(folder, MODEL))
        predictor = OpenvinoPredictor(Path(folder), {"tensors": tensors})
        results = [predictor.predict(sample) for sample in samples]
        kernels = [node.get_rt_info() for node in predictor.compiled.get_runtime_model().get_ordered_ops()]
        layers = [each for each in kernels if each["layerType"].astype(str) in ("Convolution", "FullyConnected")]
        return results, [each["runtimePrecision"].astype(str) for each in layers]


def operators(onnx_bytes, tensors, sample):
    """As the CPU device runs them."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "source.onnx").write_bytes(onnx_bytes)
        write_ir(Path(folder, "source.onnx"), Path(folder, MODEL))
        return [name for name, _ in operator_times(OpenvinoPredictor(Path(folder), {"tensors": tensors}), sample)]


def read(folder):
    """What an app sees of a model, with none of edgekiln's records."""
    model = openvino.Core().read_model(Path(folder, MODEL))
    constants = [node for node in model.get_ops() if node.get_type_name() == "Constant"]
    largest = max(constants, key=lambda node: node.get_data().size)
    return {
        "inputs": [(port.any_name, list(port.shape)) for port in model.inputs],
        "outputs": [(port.any_name, list(port.shape)) for port in model.outputs],
        "weights": largest.get_element_type().get_type_name(),
    }


def pinned_precision(folder):
    return OpenvinoPredictor(folder, {}).compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()


def telemetry():
    """The module that OpenVINO sends events through, and the installed packages."""
    sender = sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__
    return sender, sorted(each.name for each in importlib.metadata.distributions())
