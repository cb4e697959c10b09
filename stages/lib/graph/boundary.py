"""Finds where preprocessing ends and decoding begins, from the graph's structure alone. This is `auto` in a cut."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import activations, ancestors, descendants, have_same_shape, shape_of

SELECTING = {"TopK", "NonMaxSuppression", "NonZero"}
_CONVOLUTIONS = {"Conv", "ConvTranspose", "DeformConv"}
_WEIGHTED = _CONVOLUTIONS | {"Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN"}
_RESHAPING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_ENDS_A_LAYER = {"BatchNormalization", "Relu", "LeakyRelu", "PRelu", "HardSwish", "GlobalAveragePool"}
_ON_COORDINATES = _ARITHMETIC | _RESHAPING | {"Neg", "Split", "Slice", "Gather", "Concat"}


def network_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Every node that comes before decoding.

    Every node that leads to a learned layer belongs to the network. What follows depends on the output:

    - A plain output (class scores, a picture, a raw feature map) keeps all its nodes.
    - If feature maps are reshaped and joined, as in a YOLO, decoding starts after the last convolution.
    - If the output comes from dense layers, as in a DETR, decoding starts where a post-processor selects rows.
    """
    layers = _learned_layers(graph)
    if not layers:
        return set(graph)
    layer_results = {value for node in layers for value in node.outputs}
    dense_results = {value for node in layers if node.op_type not in _CONVOLUTIONS for value in node.outputs}
    core = ancestors(layer_results)
    core_values = {value for node in core for value in node.outputs}
    network, from_rows = set(core), set()
    for output in graph.outputs:
        rest = ancestors([output], core_values)
        past_the_last_layers = {value for node in ancestors([output], layer_results) for value in activations(node)}
        if not past_the_last_layers.isdisjoint(dense_results):
            from_rows |= rest
        elif not _decodes_maps(rest, output):
            network |= rest
    network |= from_rows - _post_processor(graph, from_rows, core)
    return _with_layer_endings(graph, network, layers)


def network_input(source: ir.Value) -> ir.Value:
    """The tensor that an input has become once the graph's own casting, transposing and normalising are done."""
    value = source
    while len(consumers := value.consumers()) == 1 and not value.is_graph_output():
        node = consumers[0]
        if activations(node) != [value] or node.outputs[0].is_graph_output() or not _preprocesses(node, value):
            break
        value = node.outputs[0]
    return value


def _preprocesses(node: ir.Node, value: ir.Value) -> bool:
    if node.op_type in ("Cast", "Transpose", "Identity", "Unsqueeze"):
        return True
    # A Gather or Slice that keeps the shape swaps the channels.
    return node.op_type in _ARITHMETIC | {"Gather", "Slice"} and have_same_shape(node.outputs[0], value)


def _learned_layers(graph: ir.Graph) -> list[ir.Node]:
    weights = {
        node: tensor
        for node in graph
        if node.op_type in _WEIGHTED
        for value in node.inputs[:2]
        if value is not None and (tensor := value.const_value) is not None and len(tensor.shape) > 1
    }
    return [node for node, tensor in weights.items() if not _is_fixed_formula(tensor)] or list(weights)


def _is_fixed_formula(weights: ir.TensorProtocol) -> bool:
    """Whether these are a few round numbers, as in a decoder's mean over bins or its change of box format."""
    return weights.size <= 64 and bool(np.all(weights.numpy() * 2 % 1 == 0))


def _decodes_maps(rest: Collection[ir.Node], output: ir.Value) -> bool:
    ops = {node.op_type for node in rest}
    shape = shape_of(output) or []
    if ops & SELECTING:
        return True
    is_scores = sum(size != 1 for size in shape[1:]) <= 1 and (len(shape) != 2 or "Transpose" not in ops)
    is_picture = len(shape) == 4 and (shape[1] in (1, 3) or shape[3] in (1, 3)) and shape[2] != 1
    if is_scores or is_picture:
        return False
    return bool(ops & {"Concat", "ScatterND"}) or (len(shape) != 4 and bool(ops & {"Reshape", "Flatten"}))


def _post_processor(graph: ir.Graph, rest: set[ir.Node], core: set[ir.Node]) -> set[ir.Node]:
    """The nodes that select rows, or scale them by an input such as the image's size, and those that feed them."""
    seen_by_core = {value for node in core for value in activations(node)}
    side_inputs = [v for v in graph.inputs if v not in seen_by_core and len(shape_of(v) or []) < 3]
    selectors = {node for node in rest if node.op_type in SELECTING}
    post = (descendants(graph, [*side_inputs, *(v for node in selectors for v in node.outputs)]) | selectors) & rest

    for value in [value for node in graph if node in post for value in activations(node)]:
        post |= _scoring(value, rest - post) or _box_conversion(value, rest - post)
    return post


def _scoring(value: ir.Value, free: set[ir.Node]) -> set[ir.Node]:
    """The nodes from logits to `value`, if it holds scores."""
    path = set()
    while (node := value.producer()) in free and node is not None and len(activations(node)) == 1:
        path.add(node)
        value = activations(node)[0]
        if node.op_type in ("Sigmoid", "Softmax"):
            # A sigmoid with four values a row gives boxes, not scores.
            return set() if (shape_of(value) or [None])[-1] == 4 and len(path) == 1 else path
        if node.op_type not in _RESHAPING | {"Slice", "ReduceMax", "ArgMax"}:
            break
    return set()


def _box_conversion(value: ir.Value, free: set[ir.Node]) -> set[ir.Node]:
    """If `value` is one tensor of boxes in another format, the nodes that convert it."""
    last = value.producer()
    if last not in free or last is None or last.op_type != "Concat":
        return set()
    path, origins, pending = {last}, set(), activations(last)
    while pending:
        current = pending.pop()
        node = current.producer()
        if have_same_shape(current, value):
            origins.add(current)
        elif node is None or node not in free or node.op_type not in _ON_COORDINATES:
            return set()
        elif node not in path:
            path.add(node)
            pending += activations(node)
    return path if len(origins) == 1 else set()


def _with_layer_endings(graph: ir.Graph, network: set[ir.Node], layers: Collection[ir.Node]) -> set[ir.Node]:
    """Adds the normalisation and the activation that directly follow a layer."""
    open_ends = {node.outputs[0] for node in layers}
    for node in graph:
        read = activations(node)
        if node.op_type in _ENDS_A_LAYER and len(read) == 1 and read[0] in open_ends and len(read[0].consumers()) == 1:
            network.add(node)
            open_ends.add(node.outputs[0])
    return network
