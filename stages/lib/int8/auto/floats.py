"""The nodes that the default recipe keeps in float, each with its reason."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import kind, source
from stages.lib.graph.walk import ancestors, name_of
from stages.lib.int8.auto.channels import Channels
from stages.lib.int8.response import activated

SMALL = "too small to gain from integers; its weights are stored in 8 bits"
LAST = "it writes an output, which rounding would blur"
# Rounding a Gemm's input and scaling its result cost about as much as this many multiplications a value.
BREAK_EVEN = 56
LAST_LAYERS_SHARE = 0.12
SPREAD = 8


def small_layers(graph: ir.Graph) -> dict[str, str]:
    """Unless they are most of the model."""
    weighted = [node for node in graph if layers.has_weights(node)]
    products = (node for node in weighted if kind(node) != "Conv")
    small = [node for node in products if layers.weights(node).size < BREAK_EVEN * sum(layers.weights(node).shape)]
    return dict.fromkeys(map(name_of, small), SMALL) if layers.work(small) < layers.work(weighted) / 2 else {}


def last_convs(graph: ir.Graph) -> list[ir.Node]:
    """Those that no layer follows, other than one that decodes."""
    real = [node for node in layers.layers(graph) if not _takes_an_expectation(node)]
    inner = ancestors(value for node in real for value in node.inputs if value is not None)
    return [node for node in layers.layers(graph) if node not in inner and kind(node) == "Conv"]


def _takes_an_expectation(node: ir.Node) -> bool:
    """A weighted sum of probabilities, as box decoders take."""
    before = source(node).producer()
    while before is not None and kind(before) in ("Reshape", "Transpose"):
        before = source(before).producer()
    return kind(before) == "Softmax" and layers.has_weights(node) and len(layers.weights(node)) == 1


def output_layers(graph: ir.Graph) -> dict[str, str]:
    """An integer Conv must round its result too, and no later layer averages that error away."""
    last = last_convs(graph)
    cheap = layers.work(last) <= LAST_LAYERS_SHARE * layers.work(layers.layers(graph))
    return dict.fromkeys(map(name_of, last), LAST) if cheap else {}


def uneven_layers(graph: ir.Graph, channels: Mapping[ir.Value, Channels]) -> dict[str, str]:
    reasons, last = {}, set(last_convs(graph))
    for node in graph:
        if kind(node) != "Conv" or not layers.has_weights(node):
            continue
        for side, value in (("input", source(node)), ("result", activated(node.outputs[0]))):
            if side == "result" and node in last:
                continue
            if value in channels and (widths := channels[value].widths).any():
                spread = channels[value].width / np.median(widths[widths > 0])
                if spread > SPREAD:
                    reasons[name_of(node)] = f"its {side} spans {spread:.0f} times the range of its median channel"
    return reasons
