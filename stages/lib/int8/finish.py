"""The last steps that every static artifact takes."""

from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import constant, kind, source

# The runtime moves QuantizeLinear and DequantizeLinear across these, or merges them into one.
_TRANSPARENT = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Relu", "Clip", "Identity"}


def shield_float_layers(editor: Editor) -> None:
    """ONNX Runtime quantizes, as it loads a model, any float layer that lies between two integer ones.

    A Sum of one tensor, which is a copy, hides the pattern, and so a layer that is kept in float runs in float.
    """
    for node in layers.layers(editor.graph):
        if kind(source(node, 1).producer()) == "DequantizeLinear":
            continue
        fed = _meets(node, "DequantizeLinear", lambda current: [source(current).producer()])
        if fed and _meets(node, "QuantizeLinear", ir.Node.successors):
            node.replace_input_with(0, editor.add(node, "Sum", [source(node)], name="shield"))


def _meets(start: ir.Node, wanted: str, step: Callable[[ir.Node], Iterable[ir.Node | None]]) -> bool:
    pending = [start]
    while pending:
        for node in step(pending.pop()):
            if kind(node) == wanted:
                return True
            if node is not None and (kind(node) in _TRANSPARENT or _merges_into_layer(node)):
                pending.append(node)
    return False


def _merges_into_layer(node: ir.Node) -> bool:
    return kind(node) in ("Add", "Mul", "BatchNormalization") and any(constant(v) is not None for v in node.inputs)


def store_in_half(editor: Editor, names: Collection[str]) -> None:
    """Halves the stored weights of these float layers. The runtime widens them as it loads the model."""
    for node in layers.layers(editor.graph):
        if node.name not in names or (weights := constant(node.inputs[1])) is None or weights.dtype != np.float32:
            continue
        with np.errstate(over="ignore"):
            half = weights.astype(np.float16)
        axes = tuple(axis for axis in range(weights.ndim) if axis != layers.output_axis(node))
        if (np.abs(half - weights) <= np.abs(weights).max(axis=axes, keepdims=True, initial=0) / 1024).all():
            node.replace_input_with(1, editor.add(node, "Cast", [half], name="w", to=ir.DataType.FLOAT.value))


def strip(editor: Editor) -> None:
    """Drops what nothing reads, and the shapes that a runtime infers anyway: a tenth of a small model's file."""
    editor.tidy()
    for node in editor.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape, value.type = None, None
    for value in editor.graph.initializers.values():
        if not value.is_graph_output():
            value.shape, value.type = None, None
