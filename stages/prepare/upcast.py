"""Widens a half-precision model to float32, which is what the quantizers and converters take."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.editing import set_attributes

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def upcast(model: ir.Model) -> bool:
    """Returns whether there was anything to widen. float32 holds every float16 exactly, so no weight changes."""
    changed = False
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            if value.const_value is not None and value.const_value.dtype == _HALF:
                value.const_value = _widened(value.const_value)
            if value.dtype == _HALF:
                value.dtype, changed = _FLOAT, True
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == _HALF:
                    set_attributes(node, **{name: _widened(attribute.as_tensor())})
                    changed = True
                elif name in ("to", "dtype") and attribute.value == _HALF:
                    set_attributes(node, **{name: int(_FLOAT)})
                    changed = True
    return changed


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
