"""The nodes that the default recipe keeps in float, each with its reason."""

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import kind
from stages.lib.graph.walk import ancestors, name_of
from stages.lib.int8.harm.endpoints import real_layers

SMALL = "too small to gain from integers; its weights are stored in 8 bits"
SLOWER = "it and its neighbours run quicker in float"
LAST = "it writes an output, which rounding would blur"
# Rounding a Gemm's input and scaling its result cost about as much as this many multiplications a value.
BREAK_EVEN = 56
LAST_LAYERS_SHARE = 0.12


def small_layers(graph: ir.Graph) -> dict[str, str]:
    """Unless they are most of the model."""
    weighted = [node for node in graph if layers.has_weights(node)]
    products = (node for node in weighted if kind(node) != "Conv")
    small = [node for node in products if layers.weights(node).size < BREAK_EVEN * sum(layers.weights(node).shape)]
    return dict.fromkeys(map(name_of, small), SMALL) if layers.work(small) < layers.work(weighted) / 2 else {}


def last_convs(graph: ir.Graph) -> list[ir.Node]:
    """Those that no layer follows, other than one that decodes."""
    inner = ancestors(value for node in real_layers(graph) for value in node.inputs if value is not None)
    return [node for node in layers.layers(graph) if node not in inner and kind(node) == "Conv"]


def output_layers(graph: ir.Graph) -> dict[str, str]:
    """An integer Conv must round its result too, and no later layer averages that error away."""
    last = last_convs(graph)
    cheap = layers.work(last) <= LAST_LAYERS_SHARE * layers.work(layers.layers(graph))
    return dict.fromkeys(map(name_of, last), LAST) if cheap else {}
