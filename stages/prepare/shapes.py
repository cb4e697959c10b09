"""Gives every tensor a type and a shape."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from stages.lib.graph.interface import Interface
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.graph.walk import name_of
from stages.prepare.dependence import Dependence


def fix_input_shapes(graph: ir.Graph, interface: Interface) -> None:
    """Shapes that the exporter recorded are dropped: they may be symbolic, or hold for another size."""
    for value, spec in zip(graph.inputs, interface["inputs"], strict=True):
        value.shape = ir.Shape(spec["shape"])
    for node in graph:
        for value in node.outputs:
            value.shape = None


def annotate(model: ir.Model, feeds: Arrays) -> None:
    """Runs the model to find what onnx cannot infer, such as the shapes after ONNX Runtime's own operators."""
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    fixed_shape = Dependence.of(model.graph).fixed_shape
    unknown = [
        value
        for node in model.graph
        for value in node.outputs
        if value.name
        and (value.type is None or value.shape is None or (value in fixed_shape and value.shape.is_dynamic()))
    ]
    if not unknown:
        return
    arrays = Session(model, optimize=False, fetch=[name_of(value) for value in unknown]).run(feeds)
    for value in unknown:
        if isinstance(array := arrays[name_of(value)], np.ndarray):
            value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
            value.shape = ir.Shape(array.shape if value in fixed_shape else [None] * array.ndim)
