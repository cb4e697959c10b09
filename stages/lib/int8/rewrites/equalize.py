"""One grid serves all the channels of a tensor, so narrow channels are widened, and the weights after them shrunk."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import escapes, float_inputs, is_activation, kind, producer, source
from stages.lib.int8.auto.channels import Channels
from stages.lib.int8.rewrites.fold import scale_inputs, scale_outputs

# f(s * x) = s * f(x) for each channel, when s > 0.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize")
# How much of the gap to the widest channel is closed. More spares the activations and costs the weights.
# Each needs ranges from this many values a channel, or a channel that only seemed narrow would be clipped.
POWERS = {0.0: 0, 0.25: 100, 0.5: 500, 0.75: 5_000, 1.0: 200_000}
# The share of the weights' rounding noise that error feedback leaves.
WEIGHT_NOISE = 0.5
LARGEST_FACTOR = 64.0
# A Mul before a Gemm takes time, so it must cut the noise by this much.
SMOOTHING_GAIN = 2.0


@dataclass
class _Span:
    """Tensors that must be scaled alike, between the Convs that write them and those that read them."""

    tensors: list[ir.Value]
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)


def equalize(editor: Editor, channels: dict[ir.Value, Channels]) -> None:
    """Keeps `channels` up to date."""
    seen: set[ir.Value] = set()
    for conv in editor.nodes("Conv"):
        if source(conv) in seen:
            continue
        span = _Span([source(conv)])
        closed = _grow(editor, span)
        seen.update(span.tensors)
        if not closed or not all(source(reader) in channels for reader in span.readers):
            continue
        inputs = [_on_one_grid(source(reader), channels) for reader in span.readers]
        factors = _best_factors(dict(zip(span.readers, inputs, strict=True)))
        if (factors == 1).all():
            continue
        for node in span.writers:
            scale_outputs(editor, node, factors)
        for node in span.readers:
            scale_inputs(editor, node, 1 / factors)
        for value in span.tensors:
            editor.renew(value)
            if value in channels:
                channels[value] = channels[value].scaled(factors)


def _on_one_grid(value: ir.Value, channels: dict[ir.Value, Channels]) -> Channels:
    """PRelu's result shares a grid with its input, which may reach much further below zero."""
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


def _grow(editor: Editor, span: _Span) -> bool:
    """Whether the span is closed: nothing but Convs would notice the scaling."""
    for value in span.tensors:
        if escapes(value) or value.producer() is None:
            return False
        for node in (producer(value), *value.consumers()):
            if editor.is_free(node, "Conv") and layers.has_weights(node):
                (span.writers if node.outputs[0] is value else span.readers).append(node)
                continue
            tied = _tied(node) if editor.is_free(node, *_HOMOGENEOUS, "Add", "Mul") else []
            if (
                value not in tied
                or len({item.shape[1] if item.shape and len(item.shape) > 2 else 0 for item in tied}) > 1
            ):
                return False
            span.tensors += [item for item in dict.fromkeys(tied) if item not in span.tensors]
    return len({len(value.shape or ()) for value in span.tensors}) == 1


def _tied(node: ir.Node) -> list[ir.Value]:
    """The tensors around a node that scale together."""
    inputs = float_inputs(node)
    if kind(node) == "Add":
        return [*inputs, node.outputs[0]] if len(inputs) == 2 else []
    if kind(node) == "Mul":
        ungated = [value for value in inputs if kind(value.producer()) not in ("Sigmoid", "HardSigmoid")]
        return [*ungated, node.outputs[0]] if len(ungated) == 1 else []
    return [*inputs, node.outputs[0]] if inputs == [node.inputs[0]] else []


def _factors(tensors: list[Channels], power: float) -> np.ndarray:
    """Quarter-octave steps, far coarser than what differs between CPUs. A dead channel is left alone."""
    filled = np.max([_filled(tensor) for tensor in tensors], axis=0)
    factors = np.minimum(np.where(filled > 1e-6, filled, 1) ** -power, LARGEST_FACTOR)
    return np.round(2 ** (np.round(np.log2(factors) * 4) / 4), 4)


def _filled(tensor: Channels) -> np.ndarray:
    """The grid that each channel needs, as a share of the largest, with zero where it suits the channels best."""
    below = np.arange(1, 16)[:, None] / 16
    needs = np.maximum(-tensor.low / below, tensor.high / (1 - below))
    need = needs[np.argmin(needs.sum(axis=1))]
    return need / max(need.max(), 1e-30)


def smooth(editor: Editor, channels: dict[ir.Value, Channels]) -> None:
    """The same before a Gemm, whose input is float anyway, by a Mul of its own. Transformers need it most."""
    position = {node: index for index, node in enumerate(editor.graph)}
    for value in dict.fromkeys(source(node) for node in editor.nodes("Gemm")):
        readers = [node for node in value.consumers() if editor.is_free(node, "Gemm") and layers.has_weights(node)]
        if not readers or value not in channels or not is_activation(value) or (value.shape or [1])[0] == 1:
            continue
        inputs = dict.fromkeys(readers, channels[value])
        factors = _best_factors(inputs)
        if _noise(inputs, factors) * SMOOTHING_GAIN >= _noise(inputs, np.ones_like(factors)):
            continue
        first = min(readers, key=position.__getitem__)
        scaled = editor.add(first, "Mul", [value, factors.astype(np.float32)], name=f"{first.name}/smooth")
        scaled.shape, channels[scaled] = value.shape, channels[value].scaled(factors)
        for node in readers:
            scale_inputs(editor, node, 1 / factors)
            node.replace_input_with(0, scaled)
