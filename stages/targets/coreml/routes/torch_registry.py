"""onnx2torch, with the ops and versions that it lacks. It finds a converter by an op's exact version."""

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import onnx

from stages.targets.coreml.routes.torch_ops import CONVERTERS, Node

# Its only uses of torchvision are NonMaxSuppression and RoiAlign, which no route converts, so it is not installed.
sys.modules["torchvision"] = sys.modules["torchvision.ops"] = mock.Mock()
try:
    import onnx2torch
    from onnx2torch.node_converters import registry
    from onnx2torch.utils.common import OnnxMapping, OperationConverterResult
finally:
    del sys.modules["torchvision"], sys.modules["torchvision.ops"]

# Since the last version that onnx2torch knows, up to this opset, these ops have gained only element types, or
# attributes and ranks that the rules take away. A test checks the list against ONNX's schemas.
REVIEWED_OPSET = 29
UNCHANGED = (
    "Acos", "Asin", "Atan", "AveragePool", "Cast", "Conv", "ConvTranspose", "Cos", "DepthToSpace", "Elu", "Equal",
    "Gemm", "HardSigmoid", "Identity", "InstanceNormalization", "IsNaN", "MaxPool",
    "Round", "Sin", "Softplus", "Tan", "Transpose",
)  # fmt: skip


def to_module(model: onnx.ModelProto) -> Any:
    return onnx2torch.convert(model)


def versions(op_type: str) -> list[int]:
    return sorted(
        schema.since_version
        for schema in onnx.defs.get_all_schemas_with_history()
        if (schema.domain, schema.name) == ("", op_type) and schema.since_version <= REVIEWED_OPSET
    )


def _adapted(converter: Callable[[Node], Any]) -> Callable[[Any, Any], Any]:
    def convert(node: Any, graph: Any) -> Any:
        module = converter(Node(node, graph))
        return OperationConverterResult(module, OnnxMapping(node.input_values[: module.arity], node.output_values))

    return convert


_table = registry._CONVERTER_REGISTRY
LAST_KNOWN = {op_type: max(key.version for key in _table if key.operation_type == op_type) for op_type in UNCHANGED}
for _op_type, _last in LAST_KNOWN.items():
    for _version in (version for version in versions(_op_type) if version > _last):
        _table[registry.OperationDescription("", _op_type, _version)] = registry.get_converter(_op_type, _last)
for _op_type, _converter in CONVERTERS.items():
    for _version in versions(_op_type):
        _table[registry.OperationDescription("", _op_type, _version)] = _adapted(_converter)
