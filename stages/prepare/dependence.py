"""Finds the tensors whose values, or at least whose shapes, do not depend on the inputs' values."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.graph.walk import reads

_NEVER_CONSTANT = ("Random", "Bernoulli", "Multinomial", "Sequence", "SplitToSequence", "Optional")
_SHAPED_BY_ALL_INPUTS = {
    *("NonZero", "NonMaxSuppression", "Unique", "Compress", "If", "Loop", "Scan", "ImageDecoder", "Range"),
    *("ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"),
}
_SHAPED_BY_LATER_INPUTS = (
    *("Reshape", "Expand", "Tile", "Slice", "Resize", "Upsample", "Pad", "TopK", "OneHot", "Split", "Squeeze"),
    *("Unsqueeze", "Reduce", "CenterCropPad", "Col2Im", "MaxUnpool", "AffineGrid", "DFT", "STFT", "Sequence"),
)


@dataclass
class Dependence:
    constant: set[ir.Value]
    fixed_shape: set[ir.Value]

    @classmethod
    def of(cls, graph: ir.Graph, open_inputs: Collection[str] = ()) -> "Dependence":
        """The graph's inputs count as having fixed shapes, apart from `open_inputs`."""
        constant = set(graph.initializers.values())
        fixed_shape = {*constant, *(value for value in graph.inputs if value.name not in open_inputs)}
        for node in graph:
            read = reads(node)
            known = fixed_shape if node.op_type in ("Shape", "Size") else constant
            if known.issuperset(read) and not node.op_type.startswith(_NEVER_CONSTANT):
                constant.update(node.outputs)
                fixed_shape.update(node.outputs)
            elif fixed_shape.issuperset(read) and constant.issuperset(_shaping_inputs(node)):
                fixed_shape.update(node.outputs)
        return cls(constant, fixed_shape)


def _shaping_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values, and not just their shapes, decide the shape of the result."""
    if node.op_type in _SHAPED_BY_ALL_INPUTS:
        return reads(node)
    inputs = node.inputs[1:] if node.op_type.startswith(_SHAPED_BY_LATER_INPUTS) else ()
    return [value for value in inputs if value is not None]
