"""Folds away what costs nothing in float but would each be rounded in integers."""

import numpy as np
import onnx
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph import layers
from stages.lib.graph.builder import Editor, set_attributes
from stages.lib.graph.nodes import (
    attribute,
    constant,
    dims,
    escapes,
    is_used,
    kind,
    operand,
    operands,
    producer,
    scalar,
    sole_reader,
    source,
    split_constant,
)
from stages.lib.rewrite.passes import Pass, tidy

NEWEST_QUANTIZED_OPSET = 27
_TINY = 1e-25
_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def flush_tiny_weights(editor: Editor) -> None:
    """Weight decay leaves dead channels with subnormal weights, which make a float kernel several times slower."""
    for node in filter(layers.has_weights, editor.nodes(*layers.LAYER_KINDS)):
        weights = constant(node.inputs[1])
        assert weights is not None
        sizes = np.abs(weights)
        if ((sizes > 0) & (tiny := sizes < min(_TINY, sizes.max() * 2.0**-40))).any():
            editor.set_input(node, 1, np.where(tiny, 0, weights))


def lower_opset(editor: Editor) -> None:
    """ONNX Runtime has no QuantizeLinear for the newest opset, whose operators mostly just take more types."""
    if editor.opset <= NEWEST_QUANTIZED_OPSET:
        return
    for node in filter(kind, editor.graph.all_nodes()):
        known = onnx.defs.has(node.op_type, NEWEST_QUANTIZED_OPSET)
        if not known or not set(node.attributes) <= set(
            onnx.defs.get_schema(node.op_type, NEWEST_QUANTIZED_OPSET).attributes
        ):
            raise UserError(
                f"ONNX Runtime runs INT8 up to opset {NEWEST_QUANTIZED_OPSET}, and the node {node.name!r} "
                f"({node.op_type}) needs a later one. Export the model at opset {NEWEST_QUANTIZED_OPSET} or below."
            )
    editor.opset = editor.model.opset_imports[""] = NEWEST_QUANTIZED_OPSET


def drop_identities(editor: Editor) -> None:
    for node in editor.nodes("Identity", "Dropout"):
        before, after = source(node), node.outputs[0]
        training = operand(node, 2) is not None and scalar(node.inputs[2]) != 0
        if training or any(map(is_used, node.outputs[1:])):
            continue
        if not escapes(after):
            after.replace_all_uses_with(before)
            editor.drop_unread(node)
        elif before.producer() is not None and not escapes(before):
            editor.replace(after, before)


def spell_out_axes(editor: Editor) -> None:
    """ONNX Runtime moves a Transpose through Pad and Resize without heeding `axes`. Listed nodes are rewritten too."""
    for node in editor.graph:
        if kind(node) not in ("Pad", "Resize") or (before := source(node).shape) is None:
            continue
        axes, amounts = constant(operand(node, 3)), constant(operand(node, 1))
        if kind(node) == "Pad" and axes is not None and amounts is not None:
            pads = np.zeros((2, len(before)), np.int64)
            pads[:, axes] = amounts.reshape(2, -1)
            node.replace_input_with(1, editor.store(pads.ravel()))
            node.resize_inputs(3 if operand(node, 2) else 2)
        elif kind(node) == "Resize" and (listed := attribute(node, "axes")) is not None:
            scales, after = constant(operand(node, 2)), dims(node.outputs[0])
            if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
                continue
            if scales is not None and scales.size:
                every = np.ones(len(before), np.float32)
                every[listed] = scales
                node.replace_input_with(2, editor.store(every))
                set_attributes(node, axes=None)
            elif after is not None and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
                node.replace_input_with(3, editor.store(np.array(after, np.int64)))
                set_attributes(node, axes=None)


def drop_nan_guards(editor: Editor) -> None:
    """Where(IsNaN(Softmax), 0, Softmax), which PyTorch writes for rows that a mask covers, if there is no mask."""
    for node in editor.nodes("Where"):
        test, softmax = source(node).producer(), source(node, 2).producer()
        if test is None or softmax is None or (kind(test), kind(softmax)) != ("IsNaN", "Softmax"):
            continue
        alike = dims(node.outputs[0]) == dims(source(test)) and not escapes(node.outputs[0])
        if source(test) is source(node, 2) and alike and _is_unmasked(source(softmax)):
            node.outputs[0].replace_all_uses_with(source(test))
            editor.drop_unread(node)


def _is_unmasked(scores: ir.Value) -> bool:
    """Whether they are products of matrices, with no more than finite constants added or multiplied."""
    if (array := constant(scores)) is not None:
        return bool(np.isfinite(array).all())
    node = scores.producer()
    if node is not None and kind(node) in ("Add", "Mul", "Reshape", "Transpose"):
        return all(map(_is_unmasked, operands(node)))
    return kind(node) in ("MatMul", "Einsum")


def drop_expands(editor: Editor) -> None:
    """Arithmetic broadcasts by itself, with no copy."""
    for node in editor.nodes("Add", "Sub", "Mul", "Div"):
        for index in (0, 1):
            expand, whole = source(node, index).producer(), dims(node.outputs[0])
            if (
                expand is not None
                and editor.is_free(expand, "Expand")
                and whole
                and whole == dims(node.inputs[1 - index])
            ):
                node.replace_input_with(index, source(expand))
                editor.drop_unread(expand)


def merge_reshapes(editor: Editor) -> None:
    """Those that undo each other go, and so no longer part a layer from what can be folded into it."""
    for node in editor.nodes(*_RESHAPING):
        x, result = source(node), node.outputs[0]
        while dims(x) != dims(result) and editor.is_free(x.producer(), *_RESHAPING):
            x = source(producer(x))
        if dims(result) is not None and dims(x) == dims(result) and not escapes(result):
            result.replace_all_uses_with(x)
            editor.drop_unread(node)


def fold_padding(editor: Editor) -> None:
    """Zeros padded around an image become the padding of the Conv that reads it."""
    for node in editor.nodes("Conv"):
        pad = source(node).producer()
        if pad is None or not editor.is_free(pad, "Pad") or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
            continue
        amounts = constant(pad.inputs[1])
        zeros = operand(pad, 2) is None or scalar(pad.inputs[2]) == 0
        if amounts is None or not zeros or operand(pad, 3) is not None:
            continue
        amounts = amounts.reshape(2, -1)
        if attribute(pad, "mode", "constant") != "constant" or amounts[:, :2].any() or amounts.min() < 0:
            continue
        total = amounts[:, 2:].ravel() + np.array(attribute(node, "pads", 0))
        set_attributes(node, pads=total.tolist())
        node.replace_input_with(0, pad.inputs[0])
        editor.drop_unread(pad)


def plain_gemms(editor: Editor) -> None:
    """`alpha` and `beta` go into the constants, and the bias becomes one number an output."""
    for node in editor.nodes("Gemm"):
        weights = constant(node.inputs[1])
        bias = np.zeros(1) if operand(node, 2) is None else constant(node.inputs[2])
        if layers.has_weights(node) or weights is None or weights.dtype != np.float32 or bias is None:
            continue
        if (bias := per_channel(bias, 2, weights.shape[layers.output_axis(node)])) is not None:
            editor.set_input(node, 1, weights * attribute(node, "alpha", 1.0))
            editor.set_input(node, 2, bias * attribute(node, "beta", 1.0))
            for name in ("alpha", "beta"):
                node.attributes.pop(name, None)


def fold_into_layers(editor: Editor) -> None:
    """BatchNormalization, or arithmetic with one constant a channel, goes into the Conv or Gemm before it."""
    for node in editor.nodes("Conv", "Gemm"):
        while layers.has_weights(node) and (reader := sole_reader(node.outputs[0])) is not None:
            weights = layers.weights(node)
            if reader.name in editor.frozen or (affine := as_affine(reader, weights.ndim, len(weights))) is None:
                break
            scale_outputs(editor, node, *affine)
            editor.replace(reader.outputs[0], node.outputs[0])


def scale_outputs(editor: Editor, node: ir.Node, factor: np.ndarray, shift: np.ndarray | float = 0.0) -> None:
    weights = layers.weights(node)
    if kind(node) != "MatMul":
        editor.set_input(node, 2, layers.bias(node) * factor + shift)
    weights = weights * layers.by_row(factor, weights)
    editor.set_input(node, 1, weights.T if layers.output_axis(node) else weights)


def scale_inputs(editor: Editor, node: ir.Node, factor: np.ndarray) -> None:
    weights, groups = layers.weights(node), layers.groups(node)
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    weights = (grouped * factor.reshape(groups, 1, -1, 1)).reshape(weights.shape)
    editor.set_input(node, 1, weights.T if layers.output_axis(node) else weights)


def as_affine(node: ir.Node, rank: int, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The factor and the shift that the node gives each channel, if that is all it does."""
    if kind(node) == "BatchNormalization":
        found = [array.astype(np.float64) for value in node.inputs[1:] if (array := constant(value)) is not None]
        if len(found) != 4 or len(node.outputs) > 1:
            return None
        gain, offset, mean, variance = found
        factor = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return factor, offset - mean * factor
    if kind(node) not in ("Mul", "Add", "Sub", "Div") or (parts := split_constant(node)) is None:
        return None
    values = per_channel(parts[1], rank, channels)
    if values is None or (kind(node) in ("Sub", "Div") and parts[0] is not node.inputs[0]):
        return None
    if kind(node) in ("Add", "Sub"):
        return np.ones(channels), values if kind(node) == "Add" else -values
    if kind(node) == "Div" and not values.all():
        return None
    return values if kind(node) == "Mul" else 1 / values, np.zeros(channels)


def per_channel(array: np.ndarray, rank: int, channels: int, axis: int = 1) -> np.ndarray | None:
    """A constant as one number a channel, if it broadcasts along no other axis."""
    shape = (1,) * (rank - array.ndim) + array.shape
    if len(shape) != rank or shape[axis] != array.size or array.size not in (1, channels):
        return None
    return np.broadcast_to(array.ravel(), channels).astype(np.float64) if np.isfinite(array).all() else None


FOLDS: list[Pass[Editor]] = [
    drop_identities,
    drop_nan_guards,
    drop_expands,
    spell_out_axes,
    fold_padding,
    plain_gemms,
    fold_into_layers,
    tidy,
]
