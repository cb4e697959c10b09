"""Cross-layer equalization (Nagel et al., 2019) by measured ranges, and SmoothQuant (Xiao et al., 2023) before a Gemm.

One scale serves all the channels of a tensor, so narrow channels get few levels. Each channel is multiplied by a factor
in the layers that write it, and divided by it in those that read it. `spans` finds where that can be done, and
`factors` chooses them.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.calibrator import round_outward
from stages.lib.graph.nodes import (
    attribute,
    constant,
    dims,
    escapes,
    has_constants,
    is_activation,
    kind,
    operands,
    producer,
    sole_reader,
    source,
    typical_shape,
)
from stages.lib.int8.calibration import Channels, measure_channels
from stages.lib.int8.factors import best_factors, guessed_noise, noise_after, watched, while_open
from stages.lib.int8.parameters import FUSED_SCALE, UNSCALING
from stages.lib.int8.recipe import Drafting
from stages.lib.int8.spans import Span, find_spans
from stages.lib.int8.yardstick import real_layers
from stages.lib.rewrite.fold import scale_inputs, scale_outputs

# A Mul before a Gemm takes time, so it must cut the noise by this much.
SMOOTHING_GAIN = 2.0


def equalize(editor: Drafting) -> None:
    """Scales the spans that cost no time. It measures `editor.channels`, and keeps them up to date."""
    real, spans = set(real_layers(editor.graph)), find_spans(editor, editor.backend.scales_anywhere)
    # A scale after a decoder's Softmax would make it look like a part of the network.
    spans = [span for span in spans if not span.gates and real.issuperset(span.readers)]
    inputs = (source(node) for node in editor.nodes("Gemm") if layers.has_weights(node))
    channels = editor.channels = measure_channels(editor.model, [*inputs, *watched(spans)], editor.calibration)
    for span in spans:
        is_measured = all(value in channels for value in watched([span]))
        if is_measured and (factors := best_factors(span, guessed_noise(span, channels), channels)) is not None:
            scale(editor, span, factors, channels)


def scale(editor: Editor, span: Span, factors: np.ndarray, channels: dict[ir.Value, Channels]) -> dict[ir.Value, float]:
    """Gives, for the input of each gate, the least value that still matters."""
    floors = {
        x: round_outward(float(while_open(span, x, channels).scaled(span.of_channels(x, factors)).low.min()), 0)[0]
        for x in map(source, span.gates)
        if len(x.uses()) == 2
    }
    for gate in span.gates:
        _unscale(editor, gate, span.of_channels(source(gate), factors))
    for node in span.readers:
        scale_inputs(editor, node, 1 / span.of_channels(source(node), factors))
    for value in dict.fromkeys([*span.tensors, *span.moved]):
        scaled = _apply(editor, value, span.of_channels(value, factors)) if value in span.starts else value
        if scaled is value:
            editor.renew(value)
        if value in channels:
            channels[scaled] = channels[value].scaled(span.of_channels(value, factors))
    return floors


def _apply(editor: Editor, value: ir.Value, factors: np.ndarray) -> ir.Value:
    """Gives the scaled tensor."""
    writer = producer(value)
    if kind(writer) == "Conv" and layers.has_weights(writer):
        scale_outputs(editor, writer, factors)
        return value
    weights = factors.astype(np.float32).reshape(1, -1, *[1] * (len(value.shape or ()) - 2))
    if FUSED_SCALE.of(writer):
        editor.set_input(writer, 1, np.asarray(constant(writer.inputs[1])) * weights)
        return value
    uses, nodes = list(value.uses()), list(editor.graph)
    scaled = editor.before(nodes[nodes.index(writer) + 1])("Mul", value, weights, name=f"{writer.name}/scale")
    scaled.shape = value.shape
    FUSED_SCALE.set(producer(scaled), True)
    for reader, index in uses:
        reader.replace_input_with(index, scaled)
    return scaled


def _unscale(editor: Editor, gate: ir.Node, factors: np.ndarray) -> None:
    """f * x * gate(x) is x' * gate(x' / f). The division is a depthwise Conv, which can also be a HardSigmoid."""
    x, build, is_hard = source(gate), editor.before(gate), kind(gate) == "HardSigmoid"
    slope, shift = (attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)) if is_hard else (1, 0)
    weights = (slope / factors).astype(np.float32).reshape(-1, *[1] * (len(x.shape or ()) - 1))
    bias = np.full(len(factors), shift, np.float32)
    unscaled = build("Conv", x, weights, bias, name=f"{gate.name}/unscale", group=len(factors))
    unscaled.shape = x.shape
    UNSCALING.set(producer(unscaled), weights.ravel())
    if is_hard:
        editor.replace(gate.outputs[0], build("Clip", unscaled, np.float32(0), np.float32(1)))
    else:
        gate.replace_input_with(0, unscaled)


def smooth(editor: Drafting) -> None:
    """The same before a Gemm, whose input is float anyway. Transformers need it most."""
    channels, position = editor.channels, {node: index for index, node in enumerate(editor.graph)}
    for value in dict.fromkeys(source(node) for node in editor.nodes("Gemm")):
        readers = [node for node in value.consumers() if editor.is_free(node, "Gemm") and layers.has_weights(node)]
        if not readers or value not in channels or not is_activation(value) or (value.shape or [1])[0] == 1:
            continue
        tensor, norm = channels[value], _norm_before(editor, value, readers)
        span = Span(len(tensor.low), {value: np.arange(len(tensor.low))}, [], [value], readers)
        if (factors := best_factors(span, noise := guessed_noise(span, channels), channels)) is None:
            continue
        if norm is None and noise_after(span, noise, factors, channels).total * SMOOTHING_GAIN >= noise.total:
            continue
        if norm is None:
            first = min(readers, key=position.__getitem__)
            scaled = editor.before(first)("Mul", value, factors.astype(np.float32), name=f"{first.name}/smooth")
            scaled.shape = value.shape
        else:
            scaled = value
            for index in range(1, len(operands(norm))):
                editor.set_input(norm, index, np.asarray(constant(norm.inputs[index])) * factors)
            for each in dict.fromkeys([norm.outputs[0], value]):
                editor.renew(each)
        channels[scaled] = tensor.scaled(factors)
        for node in readers:
            scale_inputs(editor, node, 1 / factors)
            node.replace_input_with(0, scaled)


def _norm_before(editor: Editor, value: ir.Value, readers: list[ir.Node]) -> ir.Node | None:
    """A LayerNormalization that only these read, and whose gain can so take the factors for nothing."""
    node = value.producer()
    if node is not None and editor.is_free(node, "Reshape") and sole_reader(source(node)) is node:
        node = source(node).producer()
    if node is None or not editor.is_free(node, "LayerNormalization") or len(node.outputs) > 1:
        return None
    fits = all(dims(each) == (typical_shape(value)[-1],) for each in operands(node)[1:]) and has_constants(node)
    return node if fits and not escapes(value) and len(value.uses()) == len(readers) else None
