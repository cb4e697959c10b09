"""The passes that fit a QDQ graph to what ONNX Runtime's optimizer and kernels will make of it."""

import math

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.nodes import (
    attribute,
    attributes,
    constant,
    dims,
    float_inputs,
    image_dims,
    is_activation,
    kind,
    name_of,
    operand,
    operands,
    producer,
    sole_reader,
    source,
)
from stages.lib.graph.runtime import size_in_bytes
from stages.lib.int8.parameters import CLIPPING, MOVING, UNSCALING
from stages.lib.int8.qdq import bounds
from stages.lib.int8.recipe import Finishing
from stages.lib.rewrite.integer_forms import CHANNELS_FIRST, CHANNELS_LAST
from stages.lib.rewrite.passes import each_node
from stages.targets.quantize.costs import FOLDED

# The runtime moves QuantizeLinear and DequantizeLinear across these, or merges them into one.
_TRANSPARENT = {"MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Relu", "Clip", "Identity"}
# The runtime spends tens of nanoseconds on each row of a broadcast or a Softmax, so short rows are made long.
_MANY_ROWS = 512
_SHORT_ROW = 32
# The most values that a constant may grow to.
_LONGEST_CONSTANT = 2048
_MOST_GATED_CHANNELS = 128
# ONNX Runtime has integer kernels for these, but does not reach them from QDQ.
_NOT_FUSED = {*CLIPPING, "Max", "Pad", "DepthToSpace", "Expand", "Tile"}
_RUNTIME_DOMAIN = "com.microsoft"
_CONTRIB = {"Add", "Mul", "Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool", "Concat"}


def unfold_stems(editor: Finishing) -> None:
    """A first Conv that stays float is quicker as it was. It keeps the weights that it has now."""
    values = ir.convenience.create_value_mapping(editor.graph, include_subgraphs=False)
    for node in editor.graph:
        if (stem := FOLDED.of(node)) and node.name in editor.floats:
            node.replace_input_with(0, values[name_of(stem.image)])
            editor.set_input(node, 1, stem.fold.unfolded(layers.weights(node)))
            node.attributes.clear()
            node.attributes.update(stem.attributes)


def _shield(editor: Editor, before: ir.Node, value: ir.Value) -> ir.Value:
    """A Sum of one tensor is a copy, which hides a pattern from the runtime's optimizer."""
    return editor.before(before)("Sum", value, name="shield")


def dequantize_once(editor: Finishing) -> None:
    """The runtime repeats a DequantizeLinear for each reader, and then no longer sees a SiLU or a GELU to fuse."""
    for node in editor.nodes("DequantizeLinear"):
        value = node.outputs[0]
        uses = [use for use in value.uses() if use.node.name in editor.floats and use.node.graph is editor.graph]
        if len(uses) > 1 and constant(source(node)) is None:
            copy = _shield(editor, next(each for each in editor.graph if each in value.consumers()), value)
            for reader, index in uses:
                reader.replace_input_with(index, copy)


def part_products_from_rounding(editor: Finishing) -> None:
    """An integer Gemm gives floats or levels. If both are read, the runtime computes it in float, weights and all."""
    for node in editor.graph:
        result = node.outputs[0]
        if kind(node) in ("Gemm", "MatMul") and node.name in editor.integer and sole_reader(result) is None:
            for reader in [reader for reader in result.consumers() if kind(reader) == "QuantizeLinear"]:
                reader.replace_input_with(0, _shield(editor, reader, result))


def shield_float_nodes(editor: Finishing) -> None:
    """As it loads a model, ONNX Runtime gives an integer kernel to a float node that lies between two integer ones.

    Some of those kernels ignore an attribute, and compute something else. Float layers are always shielded, and other
    nodes if they were meant to stay float.
    """
    for node in list(editor.graph):
        if kind(node) in layers.LAYER_KINDS:
            exposed = kind(source(node, 1).producer()) != "DequantizeLinear" and _is_between_integers(node)
        elif kind(node) in _TRANSPARENT:
            exposed = editor.opset >= 21 and _moves_signed_values(node)
        else:
            exposed = node.name in editor.floats and _is_wrapped(node)
        if exposed:
            index = min(_dequantized_inputs(node), key=lambda index: size_in_bytes(source(node, index)))
            copy = _shield(editor, node, source(node, index))
            copy.type, copy.shape = ir.TensorType(ir.DataType.FLOAT), None
            node.replace_input_with(index, copy)


def pool_before_rounding(editor: Finishing) -> None:
    """The runtime moves a QuantizeLinear ahead of a float MaxPool, which then takes its slowest kernel."""
    for node in editor.graph:
        if kind(node) == "MaxPool" and node.name in editor.floats and _is_rounded_next(node):
            for reader in node.outputs[0].consumers():
                if reader.graph is editor.graph and kind(reader) in ("QuantizeLinear", *_TRANSPARENT):
                    reader.replace_input_with(0, _shield(editor, reader, node.outputs[0]))


def pin_layouts(editor: Editor) -> None:
    """ONNX Runtime moves a cubic Resize to channels-last, where it cannot shrink. A float MaxPool stops that."""
    for node in list(editor.graph):
        if kind(node) == "Resize" and attribute(node, "mode") == "cubic" and len(source(node).shape or ()) == 4:
            copy = _shield(editor, node, source(node))
            node.replace_input_with(0, editor.before(node)("MaxPool", copy, name="shield", kernel_shape=[1, 1]))


def _dequantized_inputs(node: ir.Node) -> list[int]:
    """The positions of the inputs that come from integers, directly or through nodes that the runtime sees through."""

    def is_dequantized(value: ir.Value | None) -> bool:
        before = value.producer() if value is not None else None
        while before is not None and _is_transparent(before, node):
            before = next(value for value in operands(before) if constant(value) is None).producer()
        return kind(before) == "DequantizeLinear"

    return [index for index, value in enumerate(node.inputs) if is_dequantized(value)]


def _is_between_integers(node: ir.Node) -> bool:
    return bool(_dequantized_inputs(node)) and _is_rounded_next(node)


def _is_rounded_next(node: ir.Node) -> bool:
    pending = list(node.successors())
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


def lengthen_constants(editor: Editor) -> None:
    """A constant for each channel of a channels-last image is repeated for a row of pixels."""
    for node in editor.nodes("Add", "Sub", "Mul", "Div"):
        shape = dims(node.outputs[0])
        if not is_activation(node.outputs[0]) or shape is None or len(shape) < 2 or not 1 < shape[-1] <= _SHORT_ROW:
            continue
        if math.prod(shape[:-1]) < _MANY_ROWS or shape[-2] * shape[-1] > _LONGEST_CONSTANT:
            continue
        for index, array in enumerate(map(constant, node.inputs)):
            if array is not None and array.shape[-1:] == (array.size,) == shape[-1:]:
                editor.set_input(node, index, np.tile(array, (shape[-2], 1)))


@each_node("Softmax")
def spell_out_softmaxes(node: ir.Node, build: Builder) -> ir.Value | None:
    """Over the few bins of a box decoder, reductions and Exp along whole planes are many times quicker."""
    x, shape = source(node), dims(node.outputs[0])
    if not is_activation(node.outputs[0]) or not shape:
        return None
    axis = attribute(node, "axis", -1) % len(shape)
    if shape[axis] > _SHORT_ROW or math.prod(shape[axis + 1 :]) < _MANY_ROWS // 8:
        return None
    powers = build("Exp", build("Sub", x, build.reduce("ReduceMax", x, [axis])))
    return build("Div", powers, build.reduce("ReduceSum", powers, [axis]))


def lengthen_gates(editor: Finishing) -> None:
    """In a QDQ graph, the integer gate of a squeeze-and-excite block is repeated for a row of pixels."""
    if editor.recipe.activation_type != "uint8":
        return
    for node in [node for node in editor.graph if kind(node) == "Mul" and node.name in editor.integer]:
        shapes = [image_dims(value) for value in node.inputs]
        for index, (gate, image) in enumerate((shapes, shapes[::-1])):
            if not gate or not image or gate != (*image[:2], 1, 1):
                continue
            widening = source(node, index).producer()
            if (
                kind(widening) == "DequantizeLinear"
                and image[2] * image[3] >= _MANY_ROWS
                and image[1] <= _MOST_GATED_CHANNELS
            ):
                levels, *params = producer(source(node, index)).inputs
                assert levels is not None
                tiled = editor.before(node)("Tile", levels, np.array([1, 1, 1, image[3]]))
                node.replace_input_with(index, editor.before(node)("DequantizeLinear", tiled, *params, name="d"))


def give_scalars_full_rank(editor: Finishing) -> None:
    """With a plain scalar, the runtime goes through a tensor whose last axis is 1 a value at a time."""
    for node in [node for node in editor.graph if kind(node) in ("Add", "Mul") and node.name in editor.integer]:
        shapes = [shape for shape in map(dims, node.inputs) if shape and shape[-1] == 1 < math.prod(shape)]
        for widening in (producer(value) for value in operands(node) if shapes):
            if (level := constant(source(widening))) is not None and not level.ndim:
                widening.replace_input_with(0, editor.store(level.reshape([1] * len(shapes[0])), "k"))


def add_leaks(editor: Finishing) -> None:
    """An integer LeakyRelu is a table, read a value at a time. a * x + (1 - a) * Relu(x) takes half as long."""
    if editor.recipe.activation_type != "uint8":
        return
    for node in [node for node in editor.graph if kind(node) == "LeakyRelu" and node.name in editor.integer]:
        if 0 < (slope := attribute(node, "alpha", 0.01)) < 1:
            build, (levels, scale, zero) = editor.before(node), _quantized(source(node))
            parts = (levels, slope), (build("Clip", levels, zero, name="c"), 1 - slope)
            node.resize_inputs(2)
            for index, (part, share) in enumerate(parts):
                steps = np.asarray(constant(scale)) * np.float32(share)
                node.replace_input_with(index, build("DequantizeLinear", part, steps, zero, name="d"))
            node.op_type = "Add"
            node.attributes.clear()


def compute_silus_in_float(editor: Finishing) -> None:
    """Between integer layers, one fused float kernel is quicker than a table and a product, and rounds less.

    The runtime fuses the two nodes only if they read the same tensor, and Flatten gives them one with no copy.
    """
    if editor.recipe.activation_type != "uint8" or editor.recipe.format != "qdq":
        return
    for gate in [node for node in editor.graph if kind(node) == "Sigmoid" and node.name in editor.integer]:
        product, x, unscaling = _next_integer_node(gate), source(gate), None
        if (
            kind(conv := _previous_integer_node(x)) == "Conv"
            and UNSCALING.of(conv) is not None
            and _next_integer_node(conv) is gate
        ):
            x, unscaling = source(conv), UNSCALING.of(conv)
        if product is None or kind(product) != "Mul" or product.name not in editor.integer or x not in product.inputs:
            continue
        if not (shape := image_dims(x)) or shape != dims(product.outputs[0]):
            continue
        build, (levels, *params), quantizer = editor.before(product), _quantized(x), _quantizer(product.outputs[0])
        assert levels is not None
        rows = build(
            "Flatten", build("DequantizeLinear", build("Transpose", levels, perm=CHANNELS_LAST), *params), axis=2
        )
        if unscaling is not None:
            rows = build("Mul", rows, slopes := build("Tile", unscaling, [shape[3]]))
        rows = build("Mul", rows, build("Sigmoid", rows))
        if unscaling is not None:
            rows = build("Mul", rows, build("Reciprocal", slopes))
        rows = build("QuantizeLinear", rows, *quantizer.inputs[1:])
        result = build("Reshape", rows, [shape[axis] for axis in CHANNELS_LAST])
        editor.replace(quantizer.outputs[0], build("Transpose", result, perm=CHANNELS_FIRST))


def _next_integer_node(node: ir.Node | None) -> ir.Node | None:
    """Past a QuantizeLinear and a DequantizeLinear, if nothing else reads them."""
    for _ in range(3):
        node = node and sole_reader(node.outputs[0])
    return node


def _previous_integer_node(value: ir.Value) -> ir.Node:
    quantizer = source(producer(value)).producer()
    return (source(quantizer).producer() if quantizer and kind(quantizer) == "QuantizeLinear" else None) or producer(
        value
    )


def lower_to_integer_operators(editor: Finishing) -> None:
    """Turns DequantizeLinear, an operator and QuantizeLinear into one operator on integers."""
    recipe = editor.recipe
    everything = recipe.format == "qoperator"
    # On x86 the runtime makes signed pairs unsigned, so a signed tensor between two pairs would stop that.
    direct = MOVING | _NOT_FUSED if everything else _NOT_FUSED if recipe.activation_type == "uint8" else set()
    for node in [node for node in editor.graph if node.name in editor.integer]:
        if kind(node) in direct:
            _run_on_levels(editor, node)
        elif everything and kind(node) in ("Conv", "Gemm", "MatMul", *_CONTRIB):
            _fuse(editor, node)


def _quantized(value: ir.Value | None) -> list[ir.Value | None]:
    """The levels, scale and zero point behind a dequantized value."""
    assert value is not None
    return list(producer(value).inputs)


def _quantizer(value: ir.Value) -> ir.Node:
    reader = sole_reader(value)
    assert reader is not None and kind(reader) == "QuantizeLinear"
    return reader


def _run_on_levels(editor: Editor, node: ir.Node) -> None:
    scale, zero = (np.asarray(constant(value)) for value in _quantized(node.inputs[0])[1:])
    for index in range(len(node.inputs) if kind(node) == "Max" else 1):
        node.replace_input_with(index, _quantized(node.inputs[index])[0])
    if kind(node) in CLIPPING:
        limits = np.iinfo(zero.dtype)
        levels = np.clip(np.rint(np.array(bounds(node)) / scale) + zero, limits.min, limits.max).astype(zero.dtype)
        node.op_type = "Clip"
        node.resize_inputs(3)
        for index, level in enumerate(levels, 1):
            node.replace_input_with(index, editor.store(level, "k"))
    elif kind(node) == "Pad":
        node.resize_inputs(max(3, len(node.inputs)))
        node.replace_input_with(2, editor.store(zero, "k"))
    for value in node.outputs:
        levels_after = _quantizer(value).outputs[0]
        editor.replace(levels_after, value)


def _fuse(editor: Editor, node: ir.Node) -> None:
    op, result, settings = kind(node), node.outputs[0], attributes(node)
    arguments = [part for value in node.inputs[: None if op == "Concat" else 2] for part in _quantized(value)]
    bias = _quantized(node.inputs[2])[:1] if op in ("Conv", "Gemm") and operand(node, 2) else []
    build = editor.before(node)
    if op == "MatMul":
        x, x_scale, x_zero, w, w_scale, w_zero = arguments
        fused = build("MatMulInteger", x, w, x_zero, w_zero)
        widened = build("Cast", fused, to=ir.DataType.FLOAT.value)
        last = build("Mul", widened, np.asarray(constant(x_scale)) * np.asarray(constant(w_scale)))
    elif op == "Gemm":
        settings.pop("beta", None)
        fused = last = build("QGemm", *arguments, *bias, domain=_RUNTIME_DOMAIN, **settings)
    else:
        quantizer = _quantizer(result)
        result, params = quantizer.outputs[0], [source(quantizer, 1), source(quantizer, 2)]
        ordered = [*params, *arguments] if op == "Concat" else [*arguments, *params, *bias]
        fused = last = build(f"QLinear{op}", *ordered, domain="" if op == "Conv" else _RUNTIME_DOMAIN, **settings)
    producer(fused).name, node.name = node.name, None
    if producer(fused).domain:
        editor.model.opset_imports[_RUNTIME_DOMAIN] = 1
    editor.replace(result, last)
