"""Constant folding and shapes. A tensor that no input's values affect becomes a constant of the same name."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass, ShapeInferencePass

from stages.lib.graph.builder import Editor
from stages.lib.graph.interface import Interface
from stages.lib.graph.nodes import constant, name_of, reads
from stages.lib.graph.runtime import Arrays, Session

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
    """The tensors whose values, or at least whose shapes, do not depend on the inputs' values."""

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


def fold_constants(model: ir.Model, feeds: Arrays, open_inputs: Collection[str] = ()) -> None:
    """One run gives every constant, however long the chain. An If with a constant condition then needs another run.

    Shapes count as constants, unless they follow from one of `open_inputs`.
    """
    while True:
        LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        editor = Editor(model)
        _fold_once(editor, feeds, open_inputs)
        settled = [node for node in model.graph if node.op_type == "If" and _condition(node) is not None]
        for node in settled:
            _take_branch(editor, node)
        editor.tidy()
        if not settled:
            return
        NameFixPass()(model)


def _fold_once(editor: Editor, feeds: Arrays, open_inputs: Collection[str]) -> None:
    model, graph = editor.model, editor.graph
    known = Dependence.of(graph, open_inputs).constant
    # The node behind a constant output stays, since an output needs a node to compute it.
    kept = [node for node in graph if node.outputs[0] not in known or any(v.is_graph_output() for v in node.outputs)]
    staying = set(kept)
    results = dict.fromkeys(v for node in kept for v in reads(node) if v.producer() and v.producer() not in staying)
    if not results:
        return
    arrays = Session(model, optimize=False, fetch=[name_of(value) for value in results]).run(feeds)
    for value in results:
        editor.replace_with_constant(value, arrays[name_of(value)])


def _condition(node: ir.Node) -> bool | None:
    condition = constant(node.inputs[0])
    return None if condition is None else bool(condition.item())


def _take_branch(editor: Editor, node: ir.Node) -> None:
    graph = editor.graph
    branch = node.attributes["then_branch" if _condition(node) else "else_branch"].as_graph()
    inner, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(inner)
    for weight in weights:
        while weight.name in graph.initializers:
            weight.name = f"{weight.name}_"
        graph.register_initializer(weight)

    graph.insert_before(node, inner)
    for index, (output, result) in enumerate(zip(node.outputs, results, strict=True)):
        editor.replace_with_identity(node, output, result, f"{node.name}_{index}")
    graph.remove(node, safe=True)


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
