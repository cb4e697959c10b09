"""The last steps that every static artifact takes."""

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.editing import Editor
from stages.lib.graph.fetcher import size_in_bytes
from stages.lib.graph.nodes import attribute, constant, float_inputs, kind, operand, operands, source

# The runtime moves QuantizeLinear and DequantizeLinear across these, or merges them into one.
_TRANSPARENT = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Relu", "Clip", "Identity"}


def shield_float_nodes(editor: Editor, stays_float: Callable[[ir.Node], bool]) -> None:
    """As it loads a model, ONNX Runtime gives an integer kernel to a float node that lies between two integer ones.

    Some of those kernels ignore an attribute, and compute something else. A Sum of one tensor, which is a copy, hides
    the pattern. Float layers are always shielded, and other nodes if `stays_float` says so.
    """
    for node in list(editor.graph):
        if kind(node) in layers.LAYER_KINDS:
            exposed = kind(source(node, 1).producer()) != "DequantizeLinear" and _is_between_integers(node)
        elif kind(node) in _TRANSPARENT:
            exposed = editor.opset >= 21 and _moves_signed_values(node)
        else:
            exposed = stays_float(node) and _is_wrapped(node)
        if exposed:
            index = min(_dequantized_inputs(node), key=lambda index: size_in_bytes(source(node, index)))
            node.replace_input_with(index, editor.add(node, "Sum", [source(node, index)], name="shield"))


def pin_layouts(editor: Editor) -> None:
    """ONNX Runtime moves a cubic Resize to channels-last, where it cannot shrink. It moves no float MaxPool."""
    for node in editor.nodes("Resize"):
        if attribute(node, "mode") == "cubic" and len(source(node).shape or ()) == 4:
            copy = editor.add(node, "Sum", [source(node)], name="shield")
            node.replace_input_with(0, editor.add(node, "MaxPool", [copy], name="shield", kernel_shape=[1, 1]))


def _dequantized_inputs(node: ir.Node) -> list[int]:
    """The positions of the inputs that come from integers, directly or through nodes that the runtime sees through."""

    def is_dequantized(value: ir.Value | None) -> bool:
        before = value.producer() if value is not None else None
        while before is not None and _is_transparent(before, node):
            before = next(value for value in operands(before) if constant(value) is None).producer()
        return kind(before) == "DequantizeLinear"

    return [index for index, value in enumerate(node.inputs) if is_dequantized(value)]


def _is_between_integers(node: ir.Node) -> bool:
    pending = list(node.successors()) if _dequantized_inputs(node) else []
    while pending:
        after = pending.pop()
        if kind(after) == "QuantizeLinear":
            return True
        if _is_transparent(after, node):
            pending += after.successors()
    return False


def _moves_signed_values(node: ir.Node) -> bool:
    """From opset 21 the pair that the runtime adds after such a node names its type, and then fails to load on x86."""
    before = source(node).producer()
    if before is None or kind(before) != "DequantizeLinear" or (zero := constant(operand(before, 2))) is None:
        return False
    readers = {kind(after) for after in node.successors()}
    return zero.dtype == np.int8 and readers != {"QuantizeLinear"}


def _is_wrapped(node: ir.Node) -> bool:
    """An operator other than a layer is fused only if all its float inputs come from integers."""
    return len(_dequantized_inputs(node)) >= len(float_inputs(node)) and _is_between_integers(node)


def _is_transparent(node: ir.Node, seen_from: ir.Node) -> bool:
    if all(constant(value) is not None for value in operands(node)):
        return False
    return kind(node) in _TRANSPARENT or (kind(seen_from) in layers.LAYER_KINDS and _merges_into_layer(node))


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
