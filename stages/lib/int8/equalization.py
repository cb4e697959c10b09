"""Cross-layer equalization (Nagel et al., 2019) by measured ranges, and SmoothQuant (Xiao et al., 2023) before a Gemm.

One scale serves all the channels of a tensor, so narrow channels get few levels. Each channel is multiplied by a factor
in the layers that write it, and divided by it in those that read it. The factors are a power of each channel's share of
the range, and of a few powers the one with the least predicted noise from inputs and weights together is taken.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.calibrator import round_outward
from stages.lib.graph.nodes import attribute, escapes, float_inputs, is_activation, kind, producer, sole_reader, source
from stages.lib.int8.calibration import Channels, measure_channels
from stages.lib.int8.recipe import Drafting
from stages.lib.rewrite.fold import scale_inputs, scale_outputs

# f(s * x) = s * f(x) for each channel, when s > 0.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize")
_GATES = ("Sigmoid", "HardSigmoid")
_SIGMOID_SHUT = -7.0
# How much of the gap to the widest channel is closed. More spares the activations and costs the weights.
# Each needs ranges from this many values a channel, or a channel that only seemed narrow would be clipped.
POWERS = {0.0: 0, 0.25: 100, 0.5: 500, 0.75: 5_000, 1.0: 200_000}
# The share of the weights' rounding noise that error feedback leaves.
WEIGHT_NOISE = 0.5
LARGEST_FACTOR = 64.0
# A Mul before a Gemm takes time, so it must cut the noise by this much.
SMOOTHING_GAIN = 2.0


@dataclass
class Span:
    """Tensors that must be scaled alike, between the Convs that write them and those that read them."""

    tensors: list[ir.Value]
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    gates: list[ir.Node] = field(default_factory=list)
    """The Sigmoids of SiLU or hard-swish, which must go on reading unscaled values."""


def equalize(editor: Drafting) -> None:
    """Measures `editor.channels`, and keeps them up to date."""
    weighted = [node for node in editor.graph if layers.has_weights(node) and node.name not in editor.frozen]
    watched = map(source, (*weighted, *editor.nodes("PRelu")))
    channels = editor.channels = measure_channels(editor.model, watched, editor.calibration)
    for span in _spans(editor):
        if span.gates or not all(source(reader) in channels for reader in span.readers):
            continue
        factors = _best_factors({reader: _on_one_scale(source(reader), channels) for reader in span.readers})
        if (factors != 1).any():
            _scale(editor, span, factors, channels)


def _spans(editor: Editor) -> Iterator[Span]:
    seen: set[ir.Value] = set()
    for conv in editor.nodes("Conv"):
        if source(conv) not in seen:
            span = Span([source(conv)])
            if _grow(editor, span):
                yield span
            seen.update(span.tensors)


def _scale(editor: Editor, span: Span, factors: np.ndarray, channels: dict[ir.Value, Channels]) -> None:
    for node in span.writers:
        scale_outputs(editor, node, factors)
    for node in span.readers:
        scale_inputs(editor, node, 1 / factors)
    for value in span.tensors:
        editor.renew(value)
        if value in channels:
            channels[value] = channels[value].scaled(factors)


def gated_spans(editor: Editor) -> list[Span]:
    """Scaling these costs time, so it is done only where it is measured to help."""
    return [span for span in _spans(editor) if span.gates]


def gated_factors(span: Span, channels: dict[ir.Value, Channels]) -> tuple[np.ndarray, float] | None:
    """The factors, and how many times as coarse the scales become."""
    if not all(source(node) in channels for node in (*span.readers, *span.gates)):
        return None
    gated = [_while_open(gate, channels) for gate in span.gates]
    low, high = np.min([each.low for each in gated], axis=0), np.max([each.high for each in gated], axis=0)
    inputs = {reader: channels[source(reader)] for reader in span.readers}
    inputs = {
        reader: replace(own, low=np.minimum(own.low, low), high=np.maximum(own.high, high))
        for reader, own in inputs.items()
    }
    factors = _best_factors(inputs)
    return factors, max(each.scaled(factors).width / (each.width or 1) for each in inputs.values())


def _while_open(gate: ir.Node, channels: dict[ir.Value, Channels]) -> Channels:
    """A gate's input, less the values so far below zero that the gate is shut."""
    shut = _SIGMOID_SHUT if kind(gate) == "Sigmoid" else -attribute(gate, "beta", 0.5) / attribute(gate, "alpha", 0.2)
    return replace(channels[source(gate)], low=np.maximum(channels[source(gate)].low, min(shut, 0)))


def scale_across_gates(
    editor: Editor, span: Span, factors: np.ndarray, channels: dict[ir.Value, Channels]
) -> dict[ir.Value, float]:
    """f * x * gate(x) is x' * gate(x' / f), and the division is a depthwise Conv. Gives the least x' that matters."""
    floors = {}
    for gate in span.gates:
        x = source(gate)
        if len(x.uses()) == 2:
            floors[x] = round_outward(float(_while_open(gate, channels).scaled(factors).low.min()), 0)[0]
        weights = (1 / factors).astype(np.float32).reshape(-1, *[1] * (len(x.shape or ()) - 1))
        unscaled = editor.before(gate)("Conv", x, weights, name=f"{gate.name}/unscale", group=len(factors))
        unscaled.shape = x.shape
        gate.replace_input_with(0, unscaled)
    _scale(editor, span, factors, channels)
    return floors


def _on_one_scale(value: ir.Value, channels: dict[ir.Value, Channels]) -> Channels:
    """PRelu's result shares a scale with its input, which may reach much further below zero."""
    own = channels[value]
    if kind(value.producer()) != "PRelu" or (before := channels.get(source(producer(value)))) is None:
        return own
    return replace(own, low=np.minimum(own.low, before.low), high=np.maximum(own.high, before.high))


def _best_factors(inputs: dict[ir.Node, Channels]) -> np.ndarray:
    seen = min(tensor.seen for tensor in inputs.values())
    choices = (_factors(list(inputs.values()), power) for power, needed in POWERS.items() if seen >= needed)
    return min(choices, key=lambda factors: _noise(inputs, factors))


def _noise(inputs: dict[ir.Node, Channels], factors: np.ndarray) -> float:
    return sum(_layer_noise(reader, tensor, factors) for reader, tensor in inputs.items())


def _layer_noise(reader: ir.Node, tensor: Channels, factors: np.ndarray) -> float:
    """What rounding its input and its weights adds to a layer's result, up to a constant."""
    weights, groups, scaled = layers.weights(reader), layers.groups(reader), tensor.scaled(factors)
    grouped = np.abs(weights).reshape(groups, -1, weights.shape[1], math.prod(weights.shape[2:]))
    grouped /= factors.reshape(groups, 1, -1, 1).astype(np.float32)
    gain = np.einsum("goik,goik", grouped, grouped, dtype=np.float64)
    steps = grouped.max(axis=(2, 3)) / 127
    variances = scaled.variance.reshape(groups, -1).sum(axis=1, keepdims=True) * grouped.shape[3]
    return float(gain * (scaled.width / 255) ** 2 + WEIGHT_NOISE * (steps**2 * variances).sum())


def _grow(editor: Editor, span: Span) -> bool:
    """Whether the span is closed: nothing but Convs and gates would notice the scaling."""
    for value in span.tensors:
        if escapes(value) or value.producer() is None:
            return False
        for node in (producer(value), *value.consumers()):
            if editor.is_free(node, "Conv") and layers.has_weights(node):
                (span.writers if node.outputs[0] is value else span.readers).append(node)
                continue
            if editor.is_free(node, *_GATES) and _gates_its_input(node, value):
                span.gates.append(node)
                continue
            tied = _tied(node) if editor.is_free(node, *_HOMOGENEOUS, "Add", "Mul") else []
            if (
                value not in tied
                or len({item.shape[1] if item.shape and len(item.shape) > 2 else 0 for item in tied}) > 1
            ):
                return False
            span.tensors += [item for item in dict.fromkeys(tied) if item not in span.tensors]
    return len({len(value.shape or ()) for value in span.tensors}) == 1


def _gates_its_input(gate: ir.Node, value: ir.Value) -> bool:
    product = sole_reader(gate.outputs[0])
    rises = attribute(gate, "alpha", 1.0) > 0
    return (
        source(gate) is value and rises and product is not None and kind(product) == "Mul" and value in product.inputs
    )


def _tied(node: ir.Node) -> list[ir.Value]:
    """The tensors around a node that scale together."""
    inputs = float_inputs(node)
    if kind(node) == "Add":
        return [*inputs, node.outputs[0]] if len(inputs) == 2 else []
    if kind(node) == "Mul":
        ungated = [value for value in inputs if kind(value.producer()) not in _GATES]
        return [*ungated, node.outputs[0]] if len(ungated) == 1 else []
    return [*inputs, node.outputs[0]] if inputs == [node.inputs[0]] else []


def _factors(tensors: list[Channels], power: float) -> np.ndarray:
    """Quarter-octave steps, far coarser than what differs between CPUs. A dead channel is left alone."""
    filled = np.max([_filled(tensor) for tensor in tensors], axis=0)
    factors = np.minimum(np.where(filled > 1e-6, filled, 1) ** -power, LARGEST_FACTOR)
    return np.round(2 ** (np.round(np.log2(factors) * 4) / 4), 4)


def _filled(tensor: Channels) -> np.ndarray:
    """The range that each channel needs, as a share of the largest, with zero where it suits the channels best."""
    below = np.arange(1, 16)[:, None] / 16
    needs = np.maximum(-tensor.low / below, tensor.high / (1 - below))
    need = needs[np.argmin(needs.sum(axis=1))]
    return need / max(need.max(), 1e-30)


def smooth(editor: Drafting) -> None:
    """The same before a Gemm, whose input is float anyway, by a Mul of its own. Transformers need it most."""
    channels, position = editor.channels, {node: index for index, node in enumerate(editor.graph)}
    for value in dict.fromkeys(source(node) for node in editor.nodes("Gemm")):
        readers = [node for node in value.consumers() if editor.is_free(node, "Gemm") and layers.has_weights(node)]
        if not readers or value not in channels or not is_activation(value) or (value.shape or [1])[0] == 1:
            continue
        inputs = dict.fromkeys(readers, channels[value])
        factors = _best_factors(inputs)
        if _noise(inputs, factors) * SMOOTHING_GAIN >= _noise(inputs, np.ones_like(factors)):
            continue
        first = min(readers, key=position.__getitem__)
        scaled = editor.before(first)("Mul", value, factors.astype(np.float32), name=f"{first.name}/smooth")
        scaled.shape, channels[scaled] = value.shape, channels[value].scaled(factors)
        for node in readers:
            scale_inputs(editor, node, 1 / factors)
            node.replace_input_with(0, scaled)
