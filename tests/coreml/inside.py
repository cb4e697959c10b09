"""What the tests call inside a Core ML toolchain."""

from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from google.protobuf.json_format import MessageToDict

from stages.lib.convert.proof import Proof
from stages.lib.declare.target import NmsSettings
from stages.targets.coreml.backend import palette
from stages.targets.coreml.convert import build_package
from stages.targets.coreml.features import PACKAGE
from stages.targets.coreml.handoff import Handoff
from stages.targets.coreml.interpreter import Interpreter
from stages.targets.coreml.package import read_program, read_spec, run_nms, with_nms, write_spec
from stages.targets.coreml.settings import CoremlSettings
from stages.targets.coreml.tools import ct, mb


def convert(folder, settings):
    handoff = Handoff(folder)
    proof = Proof.load(handoff.folder)
    kept = build_package(handoff, CoremlSettings(model="m", **settings), proof, folder / PACKAGE, folder, lambda: None)
    interpreter = Interpreter.of_package(folder / PACKAGE)
    ops = [(op.op_type, op.outputs[0].dtype.__name__) for op in interpreter.ops]
    return {"kept": kept, "ops": ops, "results": interpreter.run(handoff.read("inputs", 0)), "checks": proof.checks}


def run(package, feeds):
    return Interpreter.of_package(package).run(feeds)


def describe(package):
    spec = read_spec(package)
    return MessageToDict(spec.description) | {"version": spec.specificationVersion}


def validated_nms(package):
    """The NMS stage's settings, once the spec has passed what coremltools' C++ validators check. Linux lacks them."""
    spec = read_spec(package)
    types = {feature.name: feature.type for feature in spec.description.input}
    for model in spec.pipeline.models:
        assert all(types[feature.name] == feature.type for feature in model.description.input)
        assert not any(feature.type.isOptional for feature in model.description.input)
        types |= {feature.name: feature.type for feature in model.description.output}
    assert all(types[feature.name] == feature.type for feature in spec.description.output)

    network, stage = spec.pipeline.models
    nms, sides = stage.nonMaximumSuppression, (stage.description.input, stage.description.output)
    assert network.WhichOneof("Type") == "mlProgram" and stage.specificationVersion >= 5
    assert [[feature.name for feature in side] for side in sides] == [
        [nms.confidenceInputFeatureName, nms.coordinatesInputFeatureName],
        [nms.confidenceOutputFeatureName, nms.coordinatesOutputFeatureName],
    ]
    inputs, outputs = ([feature.type.multiArrayType for feature in side] for side in sides)
    assert {array.dataType for array in inputs + outputs} == {inputs[0].FLOAT32}
    rows, labels = inputs[0].shape[0], len(nms.stringClassLabels.vector)
    assert [list(array.shape) for array in inputs] == [[rows, labels], [rows, 4]] and labels % 80 == 0
    for array, columns in zip(outputs, (labels, 4), strict=True):
        ranges = [(each.lowerBound, each.upperBound) for each in array.shapeRange.sizeRanges]
        assert not array.shape and ranges == [(0, -1), (columns, columns)]
    return MessageToDict(nms)


def set_score_threshold(package, threshold):
    spec = read_spec(package)
    spec.pipeline.models[1].nonMaximumSuppression.confidenceThreshold = threshold
    write_spec(package, spec)


def suppress(confidence, coordinates):
    network, arrays = ct.proto.Model_pb2.Model(), {"a": confidence, "b": coordinates}
    for name, array in arrays.items():
        network.description.output.add(name=name).type.multiArrayType.shape.extend(array.shape)
    return run_nms(with_nms(network, NmsSettings(), []).pipeline.models[1], arrays)


def reload(package):
    ct.models.MLModel(str(package), skip_model_load=True)


def weight_ops(package):
    operations = read_program(package).functions["main"].operations
    return [op.op_type for op in operations if op.op_type.startswith("constexpr_")]


def swap_op(package, old, new):
    spec = read_spec(package)
    for block in spec.mlProgram.functions["main"].block_specializations.values():
        next(op for op in block.operations if op.type == old).type = new
    write_spec(package, spec)


def convert_with_a_fault(folder, settings, hop):
    """As if the converter that makes this hop took Sigmoid for Tanh."""
    if hop == "torch":
        fault = mock.patch("torch.nn.Sigmoid.forward", lambda self, x: x.tanh())
    elif hop == "mil":
        lowering = {"Sigmoid": lambda name, x: mb.tanh(x=x, name=name)}
        fault = mock.patch.dict("stages.targets.coreml.direct.LOWERINGS", lowering)
    else:
        save = ct.models.MLModel.save
        fault = mock.patch.object(
            ct.models.MLModel, "save", lambda self, path: (save(self, path), swap_op(Path(path), "sigmoid", "tanh"))
        )
    with fault:
        return convert(folder, settings)


def convert_without_the_weight_library(folder, settings):
    with mock.patch.dict("sys.modules", {"coremltools.libmilstoragepython": None}):
        return convert(folder, settings)


def predict_as_on_macos(job):
    """Core ML's part is played by the interpreter, behind `predict` as coremltools documents it."""
    from stages.targets.coreml import predict

    def core_ml(model, inputs):
        feeds = {}
        for feature in model.get_spec().description.input:
            given = inputs[feature.name]
            if feature.type.HasField("imageType"):
                assert given.size == (feature.type.imageType.width, feature.type.imageType.height)
                planes = np.atleast_3d(given).transpose(2, 0, 1)
                given = planes[None, :: -1 if feature.type.imageType.colorSpace == feature.type.imageType.BGR else 1]
            feeds[feature.name] = given
        results = run(Path(model.package_path), feeds)
        for stage in model.get_spec().pipeline.models[1:]:
            results = run_nms(stage, results)
        return results

    with mock.patch.object(predict, "sys", platform="darwin"), mock.patch.object(ct.models.MLModel, "predict", core_ml):
        predict.main(job)


def palette_error(weights, bits):
    centres, places = palette(weights, bits)
    return len(centres), float(np.mean((centres[places] - weights.ravel()) ** 2))


def changes_since_onnx2torch():
    """For each op that keeps an older converter: what its later versions add or alter, beyond element types."""
    from stages.targets.coreml.torch_ops import LAST_KNOWN, REVIEWED_OPSET

    def signature(op_type, version):
        schema = onnx.defs.get_schema(op_type, version)
        attributes = {(name, str(each.default_value)) for name, each in schema.attributes.items()}
        return attributes | {(each.name, str(each.option)) for each in (*schema.inputs, *schema.outputs)}

    changes = {op: signature(op, last) ^ signature(op, REVIEWED_OPSET) for op, last in LAST_KNOWN.items()}
    return {op: sorted({name for name, _ in changed}) for op, changed in changes.items() if changed}


def missing_converters(op_types):
    from stages.targets.coreml.torch_ops import REVIEWED_OPSET, registry

    assert onnx.defs.onnx_opset_version() <= REVIEWED_OPSET
    known = {(key.operation_type, key.version) for key in registry._CONVERTER_REGISTRY}
    opsets = range(13, REVIEWED_OPSET + 1)
    wanted = {
        (op, onnx.defs.get_schema(op, at).since_version) for op in op_types for at in opsets if onnx.defs.has(op, at)
    }
    return sorted(wanted - known)
