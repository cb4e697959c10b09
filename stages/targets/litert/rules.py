"""Rewrites an ONNX graph into the operators that `lowering` converts. Results do not change.

An activation that exporters write as several nodes is marked, where LiteRT has one operator for it. Functions and
normalisations that LiteRT lacks are written out, and whatever reads at computed places becomes one Gather from a table.
"""

import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Editor, set_attributes
from stages.lib.graph.nodes import (
    attribute,
    constant,
    dims,
    dtype,
    elements,
    has_constants,
    is_used,
    kind,
    name_of,
    operand,
    operands,
    scalar,
    shape,
    sole_reader,
    source,
)
from stages.lib.rewrite import arithmetic, composites, convolutions, layout, windows
from stages.lib.rewrite.decompose import SHARED_RULES, decomposition, has_too_many_axes
from stages.lib.rewrite.fold import drop_expands, drop_nan_guards
from stages.lib.rewrite.passes import Pass, Rule
from stages.lib.rewrite.sampling import SAME_WEIGHT, apply_maps, axis_maps
from stages.lib.rewrite.windows import Window
from stages.targets.litert.layers import padding_mode, transposed_padding_mode
from stages.targets.litert.views import ABSORBED, ACTIVATION, INDICES_IN_RANGE, RESIZE

# Abramowitz and Stegun, formula 7.1.26. Its error is under 1.5e-7.
_ERF_STRETCH = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_LARGEST_BORDER = 1 << 13
_SAMPLINGS: tuple[dict[str, bool], ...] = ({}, {"halfPixelCenters": True}, {"alignCorners": True})


def mark_activations(editor: Editor) -> None:
    """The last node of each stands for all of them, and the rest are frozen, so that no rule takes them apart."""
    for node in editor.graph:
        found = _hard_swish(node) or _gelu(node)
        if found is None or has_too_many_axes(node):
            continue
        code, nodes = found
        position = next(index for index, value in enumerate(nodes[0].inputs) if scalar(value) is None)
        if dims(nodes[-1].outputs[0]) is not None and dims(nodes[-1].outputs[0]) == dims(nodes[0].inputs[position]):
            ACTIVATION.set(nodes[-1], (code, nodes[0], position))
            for absorbed in nodes[:-1]:
                ABSORBED.set(absorbed, True)
                editor.frozen.add(name_of(absorbed))


def _is(value: ir.Value | None, number: float) -> bool:
    return math.isclose(scalar(value) or 0, number, rel_tol=1e-6)


def _other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return source(node, int(node.inputs[0] is value))


def _hard_swish(gate: ir.Node) -> tuple[str, list[ir.Node]] | None:
    if kind(gate) != "HardSigmoid" or (product := sole_reader(gate.outputs[0])) is None or kind(product) != "Mul":
        return None
    standard = math.isclose(attribute(gate, "alpha", 0.2), 1 / 6, rel_tol=1e-6) and attribute(gate, "beta", 0.5) == 0.5
    return ("HARD_SWISH", [gate, product]) if standard and source(gate) in product.inputs else None


def _gelu(erf: ir.Node) -> tuple[str, list[ir.Node]] | None:
    """x * (1 + erf(x / sqrt(2))) / 2, with the factors in any order."""
    if kind(erf) != "Erf" or (first := source(erf).producer()) is None or sole_reader(source(erf)) is not erf:
        return None
    if kind(first) not in ("Div", "Mul") or not _is(first.inputs[1], 2 ** (0.5 if kind(first) == "Div" else -0.5)):
        return None
    add = sole_reader(erf.outputs[0])
    if add is None or kind(add) != "Add" or not _is(_other_input(add, erf.outputs[0]), 1):
        return None
    nodes, factors = [first, erf, add], list[ir.Value]()
    while len(factors) < 2 and (product := sole_reader(nodes[-1].outputs[0])) is not None and kind(product) == "Mul":
        factor = _other_input(product, nodes[-1].outputs[0])
        halving = factor.producer()
        joined = halving is not None and kind(halving) == "Mul" and factor is not source(first)
        factors += [source(halving, 0), source(halving, 1)] if halving is not None and joined else [factor]
        nodes.append(product)
    complete = len(factors) == 2 and source(first) in factors and any(_is(factor, 0.5) for factor in factors)
    return ("GELU", nodes) if complete else None


def function(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    match node.op_type:
        case "Neg":
            return build("Mul", x, np.array(-1, dtype(x)))
        case "IsNaN":
            return build("Not", build("Equal", x, x))
        case "Softplus":
            tail = build("Log", build("Add", build("Exp", build("Neg", build("Abs", x))), 1.0))
            return build("Add", build("Relu", x), tail)
        case "Tan":
            return build("Div", build("Sin", x), build("Cos", x))
        case "Sinh" | "Cosh":
            both = build("Sub" if node.op_type == "Sinh" else "Add", build("Exp", x), build("Exp", build("Neg", x)))
            return build("Mul", both, 0.5)
        case "Atanh":
            return build("Mul", build("Log", build("Div", build("Add", 1.0, x), build("Sub", 1.0, x))), 0.5)
        case "Asin":
            return build("Atan", build("Div", x, build("Sqrt", build("Sub", 1.0, build("Mul", x, x)))))
        case _:
            return build("Sub", math.pi / 2, build("Asin", x))


def erf(node: ir.Node, build: Builder) -> ir.Value:
    x = source(node)
    t = build("Div", 1.0, build("Add", build("Mul", build("Abs", x), _ERF_STRETCH), 1.0))
    series = build("Mul", t, _ERF_COEFFICIENTS[0])
    for coefficient in _ERF_COEFFICIENTS[1:]:
        series = build("Mul", build("Add", series, coefficient), t)
    rest = build("Mul", series, build("Exp", build("Neg", build("Mul", x, x))))
    return build("Mul", build("Sign", x), build("Sub", 1.0, rest))


def elu(node: ir.Node, build: Builder) -> ir.Value | None:
    x, alpha = source(node), attribute(node, "alpha", 1.0)
    if alpha == 1:
        return None
    return build("Add", build("Relu", x), build("Mul", build("Elu", build("Min", x, 0.0)), alpha))


def clip(node: ir.Node, build: Builder) -> ir.Value | None:
    plain = dtype(source(node)).kind == "f" and has_constants(node)
    return None if plain else arithmetic.clip_by_max_and_min(node, build)


def power(node: ir.Node, build: Builder) -> ir.Value | None:
    """A square is a product, which is quicker and has an integer form."""
    x = source(node)
    if scalar(node.inputs[1]) == 2 and shape(x) == shape(node.outputs[0]):
        return build("Mul", x, x)
    return arithmetic.power(node, build)


def gemm(node: ir.Node, build: Builder) -> ir.Value | None:
    if len(shape(source(node))) != 2:
        return arithmetic.gemm(node, build)
    if layers.has_weights(node):
        return None
    left, right = (
        build.transpose(source(node, index), [1, 0]) if attribute(node, name) else source(node, index)
        for index, name in enumerate(("transA", "transB"))
    )
    result = _scaled(build("MatMul", left, right), attribute(node, "alpha", 1.0), build)
    bias = operand(node, 2)
    return result if bias is None else build("Add", result, _scaled(bias, attribute(node, "beta", 1.0), build))


def _scaled(x: ir.Value, factor: float, build: Builder) -> ir.Value:
    return x if factor == 1 else build("Mul", x, factor)


def normalization(node: ir.Node, build: Builder) -> ir.Value | None:
    if any(map(is_used, node.outputs[1:])):
        return None
    x, *affine = operands(node)
    rank = len(shape(x))
    if node.op_type == "InstanceNormalization":
        axes, affine = range(2, rank), [build.reshape(value, shape(value) + [1] * (rank - 2)) for value in affine]
    else:
        axes = range(attribute(node, "axis", -1) % rank, rank)
    centred = build("Sub", x, build.reduce("ReduceMean", x, axes))
    variance = build.reduce("ReduceMean", build("Mul", centred, centred), axes)
    result = build("Div", centred, build("Sqrt", build("Add", variance, attribute(node, "epsilon", 1e-5))))
    for op_type, value in zip(("Mul", "Add"), affine, strict=False):
        result = build(op_type, result, value)
    return result


def smallest_k(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    if attribute(node, "largest", 1):
        return None
    negated = build("Neg", source(node))
    values, indices = build.several(2, "TopK", negated, node.inputs[1], axis=attribute(node, "axis", -1))
    return [build("Neg", values), indices]


def _take(table: ir.Value, rows: ir.Value, build: Builder) -> ir.Value:
    result = build("Gather", table, rows, axis=0)
    INDICES_IN_RANGE.set(build.added[-1], True)
    return result


def _from_the_start(indices: ir.Value, lengths: np.ndarray, build: Builder) -> ir.Value:
    """A negative index counts from the end."""
    if (known := constant(indices)) is not None:
        return build.constant(known.astype(np.int64) % lengths)
    first = indices
    while (node := first.producer()) is not None and kind(node) in ("Reshape", "Tile", "Transpose"):
        first = source(node)
    indices = build.cast(indices, np.int64)
    if node is not None and kind(node) in ("TopK", "ArgMax", "ArgMin") and first is node.outputs[-1]:
        return indices
    return build("Where", build("Less", indices, np.array(0)), build("Add", indices, lengths), indices)


def gather(node: ir.Node, build: Builder) -> ir.Value | None:
    """Neighbouring constant indices are a Slice, which more delegates run."""
    x, indices, axis = source(node), constant(node.inputs[1]), attribute(node, "axis", 0)
    if indices is not None and indices.size:
        places = indices.ravel() % shape(x)[axis]
        if (np.diff(places) == 1).all():
            return build.reshape(build.slice(x, axis, int(places[0]), int(places[-1]) + 1), shape(node.outputs[0]))
    return layout.gather(node, build)


def gather_elements(node: ir.Node, build: Builder) -> ir.Value:
    x, indices = operands(node)
    dims = shape(x)
    axis = attribute(node, "axis", 0) % len(dims)
    places = np.indices(shape(indices))
    places[axis] = 0
    steps = build("Mul", _from_the_start(indices, np.array(dims[axis]), build), np.array(math.prod(dims[axis + 1 :])))
    rows = build("Add", steps, np.ravel_multi_index(tuple(places), dims).astype(np.int64))
    return _take(build.reshape(x, [math.prod(dims)]), rows, build)


def gather_nd(node: ir.Node, build: Builder) -> ir.Value:
    x, indices = operands(node)
    dims, batch_axes, depth = shape(x), attribute(node, "batch_dims", 0), shape(indices)[-1]
    batch, indexed = math.prod(dims[:batch_axes]), dims[batch_axes : batch_axes + depth]
    places = _from_the_start(indices, np.array(indexed), build)
    places = build.reshape(places, [batch, math.prod(shape(indices)[batch_axes:-1]), depth])
    strides = np.array([math.prod(indexed[axis + 1 :]) for axis in range(depth)])
    rows = build.reduce("ReduceSum", build("Mul", places, strides), [2], keepdims=0)
    rows = build("Add", rows, np.arange(batch)[:, None] * math.prod(indexed))
    table = build.reshape(x, [batch * math.prod(indexed), math.prod(dims[batch_axes + depth :])])
    return build.reshape(_take(table, rows, build), shape(node.outputs[0]))


def grid_sample(node: ir.Node, build: Builder) -> ir.Value | None:
    """The image gets a border of zeros, one pixel wide before and two after, so that every corner lies inside it."""
    x, grid = operands(node)
    mode = attribute(node, "mode", "linear")
    if len(shape(x)) != 4 or "cubic" in mode:
        return None
    (batch, channels, height, width), (_, rows, columns, _) = shape(x), shape(grid)
    bordered = build.transpose(build("Pad", x, [0, 0, 1, 1, 0, 0, 2, 2]), [0, 2, 3, 1])
    pitch, plane = width + 3, (height + 3) * (width + 3)
    table = build.reshape(bordered, [batch * plane, channels])

    points = _pixel_positions(node, build.reshape(grid, [batch, rows * columns, 2]), (width, height), build)
    corner = build("Round" if mode == "nearest" else "Floor", points)
    first = build.reduce("ReduceSum", build("Mul", corner, np.array([1, pitch], np.float32)), [2])
    around = [0] if mode == "nearest" else [0, 1, pitch, pitch + 1]
    offsets = np.arange(batch).reshape(-1, 1, 1) * plane + pitch + 1 + around
    # Not marked as in range: a NaN in the grid gives any index.
    result = build("Gather", table, build("Add", build.cast(first, np.int64), offsets), axis=0)
    if mode != "nearest":
        fractions = build("Sub", points, corner)
        across, down = (
            build("Abs", build("Sub", build.slice(fractions, 2, axis, axis + 1), np.array(ends, np.float32)))
            for axis, ends in enumerate(([1, 0, 1, 0], [1, 1, 0, 0]))
        )
        weights = build.reshape(build("Mul", across, down), [batch, rows * columns, 4, 1])
        result = build.reduce("ReduceSum", build("Mul", result, weights), [2])
    return build.transpose(build.reshape(result, [batch, rows, columns, channels]), [0, 3, 1, 2])


def _pixel_positions(node: ir.Node, grid: ir.Value, size: tuple[int, int], build: Builder) -> ir.Value:
    """Brought within the image, or with `padding_mode: zeros` to at most one pixel outside it."""
    sizes, padding = np.array(size, np.float32), attribute(node, "padding_mode", "zeros")
    aligned = attribute(node, "align_corners", 0)
    if padding == "reflection":
        shifted = build("Add", grid, 1.0)
        folded = build("Sub", shifted, build("Mul", build("Round", build("Mul", shifted, 0.25)), 4.0))
        grid = build("Sub", build("Abs", folded), 1.0)
    points = build("Add", build("Mul", grid, (sizes - aligned) / 2), (sizes - 1) / 2)
    outside = float(padding == "zeros")
    return build("Min", build("Max", points, -outside), sizes - 1 + outside)


def pad(node: ir.Node, build: Builder) -> ir.Value | None:
    """XNNPACK pads only with zeros, so a narrow border of another value is joined on as a constant."""
    added = elements(node.outputs[0]) - elements(source(node))
    joined = bool(scalar(operand(node, 2))) and added <= _LARGEST_BORDER
    return layout.pad(node, build, ("reflect",) if joined else ("reflect", "constant"))


def space_to_depth(node: ir.Node, build: Builder) -> ir.Value | None:
    return layout.space_to_depth(node, build) if attribute(node, "mode") == "CRD" else None


def pool(node: ir.Node, build: Builder) -> ir.Value | list[ir.Value] | None:
    """LiteRT's average leaves the padding out of its count."""
    if len(node.outputs) > 1:
        return windows.maximum_with_indices(node, build)
    window, is_maximum = Window.of(node), node.op_type == "MaxPool"
    if (window.span != window.kernel).any():
        before, _ = windows.window_pads(node, window.overhang)
        return windows.dilated_maximum(node, window, before, build) if is_maximum else None
    mode = padding_mode(node)
    if is_maximum or mode == "VALID" or (mode == "SAME" and not attribute(node, "count_include_pad", 0)):
        return None
    return windows.padded_pool(node, build)


def conv_transpose(node: ir.Node, build: Builder) -> ir.Value | None:
    """With groups it becomes Convs. Where it cannot, groups and dilation are written into the weights, as zeros."""
    if (weights := constant(node.inputs[1])) is None:
        return None
    if layers.groups(node) > 1 and convolutions.can_be_conv(node):
        return convolutions.as_convs(node, build)
    window, groups = Window.of(node), layers.groups(node)
    if groups > 1 or (window.span != window.kernel).any():
        inputs, outputs = len(weights) // groups, weights.shape[1]
        dense = np.zeros((len(weights), outputs * groups, *window.span), weights.dtype)
        taps = [slice(None, None, step) for step in attribute(node, "dilations", [1] * len(window.span))]
        for group in range(groups):
            rows, columns = slice(group * inputs, (group + 1) * inputs), slice(group * outputs, (group + 1) * outputs)
            dense[(rows, columns, *taps)] = weights[rows]
        node.replace_input_with(1, build.constant(dense))
        set_attributes(node, group=None, dilations=None, kernel_shape=None)
    return None if transposed_padding_mode(node) else windows.cropped_conv_transpose(node, build)


def resize(node: ir.Node, build: Builder) -> ir.Value | None:
    """LiteRT's own operator where that samples at the same points, and otherwise a gather or a matrix product."""
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize" or not has_constants(node):
        return None
    x, maps = source(node), axis_maps(node)
    orders = [axes for axes in ((0, 2, 3, 1), (0, 1, 2, 3)) if set(maps) <= set(axes[1:3])]
    if maps and orders and len(shape(x)) == 4 and dtype(x).kind == "f":
        for code, weights_of in (("RESIZE_NEAREST_NEIGHBOR", _nearest), ("RESIZE_BILINEAR", _linear)):
            for options in _SAMPLINGS:
                pairs = ((wanted, weights_of(len(wanted), wanted.shape[1], options)) for wanted in maps.values())
                if all(np.allclose(wanted, given, rtol=0, atol=SAME_WEIGHT) for wanted, given in pairs):
                    RESIZE.set(node, (code, orders[0], {"alignCorners": False, **options}))
                    return None
    return apply_maps(maps, x, build)


def _scale(result: int, length: int, options: dict[str, bool]) -> np.float32:
    corners = "alignCorners" in options and result > 1
    return np.float32(length - corners) / np.float32(result - corners)


def _nearest(result: int, length: int, options: dict[str, bool]) -> np.ndarray:
    """In float32, as LiteRT's kernel works it out."""
    points = (np.arange(result, dtype=np.float32) + ("halfPixelCenters" in options) / 2) * _scale(
        result, length, options
    )
    picked = np.floor(points + ("alignCorners" in options) / 2).astype(int)
    return np.eye(length)[np.minimum(picked, length - 1)]


def _linear(result: int, length: int, options: dict[str, bool]) -> np.ndarray:
    offset = ("halfPixelCenters" in options) / 2
    points = (np.arange(result) + offset) * _scale(result, length, options) - offset
    return np.maximum(1 - np.abs(np.clip(points, 0, length - 1)[:, None] - np.arange(length)), 0)


RULES: dict[str, Rule] = {
    **{op_type: rule for op_type, rule in SHARED_RULES.items() if op_type != "HardSwish"},
    **dict.fromkeys(("Acos", "Asin", "Atanh", "Cosh", "IsNaN", "Neg", "Sinh", "Softplus", "Tan"), function),
    **dict.fromkeys(("InstanceNormalization", "LayerNormalization"), normalization),
    "Clip": clip,
    "Elu": elu,
    "Erf": erf,
    "Gemm": gemm,
    "HardSigmoid": composites.hard_sigmoid,
    "Pow": power,
    "TopK": smallest_k,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "GridSample": grid_sample,
    "Pad": pad,
    "SpaceToDepth": space_to_depth,
    "AveragePool": pool,
    "MaxPool": pool,
    "ConvTranspose": conv_transpose,
    "Resize": resize,
}

PASSES: list[Pass[Editor]] = [
    drop_nan_guards,
    drop_expands,
    mark_activations,  # Before the rules, since they would take a HardSigmoid or an Erf apart.
    decomposition(RULES),
]
