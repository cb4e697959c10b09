"""Convolutions that no runtime has a quick integer kernel for, written as ones that have."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Editor, Note
from stages.lib.graph.nodes import (
    attribute,
    attributes,
    constant,
    dims,
    escapes,
    has_constants,
    image_dims,
    kind,
    operand,
    producer,
    scalar,
    shape,
    sole_reader,
    source,
)
from stages.lib.rewrite.decompose import ELEMENTWISE
from stages.lib.rewrite.fold import as_affine
from stages.lib.rewrite.passes import Pass, each_node
from stages.lib.rewrite.windows import Window, transposed_crops

ENLARGES = Note[str]("enlarges")
"""On each Conv that stands for a part of a ConvTranspose: the name of that node."""
# With more results for each channel than this, the parts would be too many.
_LARGEST_MULTIPLIER = 4


def _clip_after(editor: Editor, value: ir.Value) -> ir.Node | None:
    reader = sole_reader(value)
    return reader if reader is not None and editor.is_free(reader, "Relu", "Clip") and has_constants(reader) else None


def _joined(parts: list[ir.Value], clip: ir.Node | None, build: Builder) -> ir.Value:
    """A clip goes right after each Conv, where the kernel does it for nothing."""
    if clip is not None:
        parts = [build(clip.op_type, part, *clip.inputs[1:]) for part in parts]
    return build("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]


def _take_name(node: ir.Node, result: ir.Value) -> None:
    """So that layers.json and `keep_float` still know the layer by it."""
    producer(result).name, node.name = node.name, None


def split_channel_multipliers(editor: Editor) -> None:
    """A depthwise Conv with several results for each channel becomes as many plain ones, side by side."""
    for node in filter(layers.has_weights, editor.nodes("Conv")):
        weights, groups, end = layers.weights(node), layers.groups(node), node.outputs[0]
        count = len(weights) // groups
        if groups == 1 or weights.shape[1] > 1 or not 1 < count <= _LARGEST_MULTIPLIER or not image_dims(end):
            continue
        build, clip = editor.before(node), _clip_after(editor, end)
        parts = [
            build("Conv", source(node), *(each[part::count] for each in (weights, layers.bias(node))),
                  name=f"{node.name}/{part}", **attributes(node))
            for part in range(count)
        ]  # fmt: skip
        _take_name(node, parts[0])
        result, end = _joined(parts, clip, build), end if clip is None else clip.outputs[0]
        batch, channels, *sides = shape(end)
        if readers := _dense_readers(editor, end):
            order = np.arange(channels).reshape(groups, count).T.ravel()
            for reader in readers:
                editor.set_input(reader, 1, layers.weights(reader)[:, order])
        else:
            result = build.transpose(build.reshape(result, [batch, count, groups, *sides]), (0, 2, 1, 3, 4))
            result = build.reshape(result, shape(end))
        # Statistics are of whole tensors, and so hold for any order of the channels.
        editor.replace(end, result)


def _dense_readers(editor: Editor, value: ir.Value) -> list[ir.Node]:
    """The Convs that read it, perhaps after a function of each element, if nothing else would notice its order."""
    tensors, functions, convs = [value], list[ir.Node](), list[ir.Node]()
    for each in tensors:
        if escapes(each):
            return []
        for node in (node for node in each.consumers() if node not in functions):
            if editor.is_free(node, "Conv") and layers.has_weights(node) and layers.groups(node) == 1:
                convs.append(node)
            elif kind(node) in (*ELEMENTWISE, "HardSwish", "Mish"):
                functions.append(node)
                tensors.append(node.outputs[0])
            else:
                return []
    others = (each for node in functions for each in node.inputs if each is not None and each not in tensors)
    return convs if all(scalar(each) is not None for each in others) else []


def can_be_conv(node: ir.Node) -> bool:
    """Of a ConvTranspose."""
    if not (image_dims(node.inputs[0]) and dims(node.outputs[0]) and has_constants(node)):
        return False
    window = Window.of(node)
    whole = -(-window.kernel // window.strides) * window.strides
    before, after = transposed_crops(node)
    fits = before.min() >= 0 and (after + whole - window.kernel).min() >= 0
    return bool(fits and len(set(window.strides)) == 1 and (window.span == window.kernel).all())


def as_convs(
    node: ir.Node, build: Builder, affine: tuple[np.ndarray, np.ndarray] | None = None, clip: ir.Node | None = None
) -> ir.Value:
    """A ConvTranspose as a sub-pixel convolution (Shi et al., 2016): a Conv for each place in a block of the result.

    `affine` and `clip` are applied to the result.
    """
    window, groups, weights = Window.of(node), layers.groups(node), np.asarray(constant(node.inputs[1]))
    step, taps = int(window.strides[0]), -(-window.kernel // window.strides)
    weights = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    weights = weights.reshape(-1, *weights.shape[2:])
    bias = np.zeros(len(weights)) if (given := constant(operand(node, 2))) is None else given
    if affine:
        weights, bias = weights * layers.by_row(affine[0], weights), bias * affine[0] + affine[1]
    weights = np.pad(weights, [(0, 0), (0, 0), *((0, extra) for extra in taps * step - window.kernel)])
    places = itertools.product(range(step), repeat=2)
    kernels = [np.flip(weights[:, :, row::step, column::step], (2, 3)) for row, column in places]
    # Whole blocks are cropped by padding less.
    start = transposed_crops(node)[0]
    end = (window.source + taps - 1) * step - start - window.result
    dropped = np.minimum([start // step, end // step], taps - 1)
    settings = {"group": groups, "pads": (taps - 1 - dropped).ravel().tolist(), "name": f"{node.name}/conv"}
    parts = [
        build("Conv", source(node), each.astype("f4"), np.resize(bias, len(each)).astype("f4"), **settings)
        for each in ([np.concatenate(kernels)] if groups == 1 else kernels)
    ]
    for part in parts:
        ENLARGES.set(producer(part), node.name)
    _take_name(node, parts[0])
    result = _joined(parts, clip, build)
    result = build("DepthToSpace", result, blocksize=step) if step > 1 else result
    first = start - dropped[0] * step
    if shape(result) == shape(node.outputs[0]):
        return result
    return build("Slice", result, first.tolist(), (first + window.result).tolist(), [2, 3])


def transposed_convs_to_convs(editor: Editor) -> None:
    """With the BatchNormalization and the clip that follow."""
    for node in filter(can_be_conv, editor.nodes("ConvTranspose")):
        end = node.outputs[0]
        factor, shift = np.ones(shape(end)[1]), np.zeros(shape(end)[1])
        while (reader := sole_reader(end)) is not None and reader.name not in editor.frozen:
            if (affine := as_affine(reader, 4, len(factor))) is None:
                break
            factor, shift, end = factor * affine[0], shift * affine[0] + affine[1], reader.outputs[0]
        clip = _clip_after(editor, end)
        result = as_convs(node, editor.before(node), (factor, shift), clip)
        editor.replace(end if clip is None else clip.outputs[0], result)


def split_wide_depthwise(most_taps: int) -> Pass[Editor]:
    """A depthwise Conv with more taps than this becomes a sum of Convs on alternate rows or columns."""

    @each_node("Conv")
    def split_wide_depthwise(node: ir.Node, build: Builder) -> ir.Value | None:
        if not (layers.has_weights(node) and layers.is_depthwise(node) and image_dims(node.inputs[0])):
            return None
        weights = layers.weights(node)
        parts = _alternate([*map(range, weights.shape[2:])], most_taps)
        if len(parts) == 1:
            return None
        pads, dilations = layers.padding(node, shape(source(node))[2:]), attribute(node, "dilations", [1, 1])
        margins = [
            [(taps[0], size - 1 - taps[-1]) for taps, size in zip(each, weights.shape[2:], strict=True)]
            for each in parts
        ]
        own_pads = pads - (np.array(margins).transpose(0, 2, 1) * dilations).reshape(-1, 4)
        if own_pads.min() < 0:
            return None
        total = None
        for (rows, columns), each in zip(parts, own_pads.tolist(), strict=True):
            settings = {
                "dilations": [rows.step * dilations[0], columns.step * dilations[1]],
                "strides": attribute(node, "strides", [1, 1]),
                "name": f"{node.name}/part",
            }
            bias = layers.bias(node) * (total is None)
            part = build(
                "Conv", source(node), weights[:, :, rows][..., columns], bias, group=len(weights), pads=each, **settings
            )
            if total is None:
                _take_name(node, part)
            total = part if total is None else build("Add", total, part)
        return total

    return split_wide_depthwise


def _alternate(taps: list[range], most: int) -> list[list[range]]:
    if math.prod(map(len, taps)) <= most:
        return [taps]
    axis = int(len(taps[1]) > len(taps[0]))
    halves = ([*taps[:axis], taps[axis][start::2], *taps[axis + 1 :]] for start in (0, 1))
    return [part for half in halves for part in _alternate(half, most)]
