"""Operators with a slow integer kernel, or none, written as ones with a quick kernel."""

import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import (
    attribute,
    constant,
    dims,
    is_activation,
    kind,
    operand,
    sole_reader,
    source,
    split_constant,
)
from stages.lib.int8.rewrites.fold import as_affine, per_channel

# The depthwise kernel's cost grows with the window, and the pooling kernel's hardly does.
_LARGEST_WINDOW = 9


def image_dims(value: ir.Value | None) -> tuple[int, ...] | None:
    shape = dims(value)
    return shape if is_activation(value) and shape is not None and len(shape) == 4 and all(shape) else None


def means_to_pools(editor: Editor) -> None:
    for node in editor.nodes("ReduceMean"):
        shape = image_dims(node.inputs[0])
        axes = constant(operand(node, 1)) if operand(node, 1) else attribute(node, "axes")
        if shape is None or axes is None or sorted(int(axis) % 4 for axis in axes) != [2, 3]:
            continue
        name = f"{node.name}/pool"
        result = editor.add(node, "GlobalAveragePool", [source(node)], name=name, shape=(*shape[:2], 1, 1))
        if not attribute(node, "keepdims", 1):
            result = editor.add(node, "Flatten", [result])
        editor.replace(node.outputs[0], result)


def pools_to_convs(editor: Editor) -> None:
    for node in editor.nodes("AveragePool"):
        shape, result = image_dims(node.inputs[0]), dims(node.outputs[0])
        if shape is None or result is None or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
            continue
        window, strides = attribute(node, "kernel_shape"), attribute(node, "strides", [1, 1])
        pads = attribute(node, "pads", [0] * 4)
        whole = tuple((shape[2 + i] + pads[i] + pads[2 + i] - window[i]) // strides[i] + 1 for i in (0, 1))
        even = not any(pads) or attribute(node, "count_include_pad")
        plain = set(attribute(node, "dilations", [1])) == {1} and whole == result[2:]
        if even and plain and math.prod(window) <= _LARGEST_WINDOW:
            weights = np.full((shape[1], 1, *window), 1 / math.prod(window), np.float32)
            settings = {"group": shape[1], "strides": strides, "pads": pads}
            conv = editor.add(node, "Conv", [source(node), weights], name=f"{node.name}/conv", **settings)
            editor.replace(node.outputs[0], conv)


def batch_norms_to_convs(editor: Editor) -> None:
    """Those that follow an Add or a Concat, as in DenseNet, have no Conv to fold into."""
    for node in editor.nodes("BatchNormalization"):
        shape = image_dims(node.inputs[0])
        if shape is None or source(node).producer() is None or (affine := as_affine(node, 4, shape[1])) is None:
            continue
        factor, shift = (part.astype(np.float32) for part in affine)
        operands = source(node), factor.reshape(-1, 1, 1, 1), shift
        editor.replace(node.outputs[0], editor.add(node, "Conv", operands, name=f"{node.name}/conv", group=shape[1]))


def shuffles_to_gathers(editor: Editor) -> None:
    """Reshape, Transpose, Reshape that only reorders channels is one Gather, twenty times quicker in integers."""
    for first in editor.nodes("Reshape"):
        shape, middle = image_dims(first.inputs[0]), dims(first.outputs[0])
        turn = sole_reader(first.outputs[0])
        if shape is None or middle is None or turn is None or not editor.is_free(turn, "Transpose"):
            continue
        last = sole_reader(turn.outputs[0])
        if last is None or not editor.is_free(last, "Reshape"):
            continue
        planes = np.arange(math.prod(shape)).reshape(middle).transpose(attribute(turn, "perm"))
        if dims(last.outputs[0]) == shape:
            _gather_channels(editor, source(first), last.outputs[0], planes.reshape(shape))
            continue
        # An export from NCNN-minded code keeps the groups on a new first axis, then picks them one by one.
        for pick in last.outputs[0].consumers():
            index, stacked = constant(operand(pick, 1)), dims(last.outputs[0])
            if editor.is_free(pick, "Gather") and index is not None and stacked is not None:
                picked = planes.reshape(stacked).take(index, attribute(pick, "axis", 0))
                _gather_channels(editor, source(first), pick.outputs[0], picked)


def _gather_channels(editor: Editor, x: ir.Value, result: ir.Value, positions: np.ndarray) -> None:
    """`positions` says where in `x` each element of `result` comes from."""
    shape, node = dims(x), result.producer()
    if shape is None or node is None or positions.ndim != 4:
        return
    channels = positions[0, :, 0, 0] // (shape[2] * shape[3])
    if channels.max() < shape[1] and np.array_equal(np.arange(math.prod(shape)).reshape(shape)[:, channels], positions):
        editor.replace(result, editor.add(node, "Gather", [x, channels], name=f"{node.name}/gather", axis=1))


def matmuls_to_gemms(editor: Editor) -> None:
    """The runtime would merge MatMul and Add into a Gemm with a float bias, which has no integer kernel."""
    rows: dict[ir.Value, ir.Value] = {}
    for node in editor.nodes("MatMul"):
        x, end = source(node), node.outputs[0]
        if not layers.has_weights(node) or not x.shape or (len(x.shape) != 2 and not (dims(x) and dims(end))):
            continue
        outputs, inputs = layers.weights(node).shape
        bias, add = np.zeros(outputs), sole_reader(end)
        if add is not None and editor.is_free(add, "Add") and (parts := split_constant(add)):
            found = per_channel(parts[1], len(x.shape), outputs, axis=-1)
            if found is not None:
                bias, end = found, add.outputs[0]
        count = math.prod(dims(x) or ()) // inputs
        if len(x.shape) != 2 and x not in rows:
            rows[x] = editor.add(node, "Reshape", [x, np.array([count, inputs])], shape=(count, inputs))
        name, node.name = node.name, None
        result = editor.add(node, "Gemm", [rows.get(x, x), node.inputs[1], bias.astype(np.float32)])
        gemm = result.producer()
        assert gemm is not None and kind(gemm) == "Gemm"
        gemm.name = name
        if x in rows:
            result.shape = ir.Shape((count, outputs))
            result = editor.add(node, "Reshape", [result, np.array(dims(node.outputs[0]))])
        editor.replace(end, result)
