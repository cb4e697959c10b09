"""Chooses the factor for each channel of a span.

A tensor's step grows with its widest channel, and a channel's noise falls with the square of its factor. With a 4-norm
in place of the widest, the factors with the least noise are the fixed point of a short iteration. They stretch a
channel the further, the more its noise matters, and so leave the others room for values that no sample has shown.

Stretching costs the readers' weights their precision. So of a few powers of those factors, the one with the least noise
from tensors and weights together is taken.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import attribute, kind, sole_reader, source
from stages.lib.int8.calibration import Channels
from stages.lib.int8.spans import Span

NORM, ROUNDS = 4, 8
POWERS = (0, 0.25, 0.5, 0.75, 1)
LARGEST_FACTOR = 256.0
# A channel's range from n values may be 1 + ROOM / sqrt(n) times too narrow.
ROOM = 40
# The share of the weights' rounding noise that error feedback leaves.
WEIGHT_NOISE = 0.5
_SIGMOID_SHUT = -7.0

Measured = Mapping[ir.Value, Channels]


@dataclass(frozen=True)
class Noise:
    """In one unit: from rounding each channel of a span's tensors, and from the weights of its readers."""

    tensors: dict[ir.Value, np.ndarray]
    weights: dict[ir.Node, float]

    @property
    def total(self) -> float:
        return float(sum(each.sum() for each in self.tensors.values()) + sum(self.weights.values()))


def watched(spans: Iterable[Span]) -> list[ir.Value]:
    """The tensors that have a range of their own. A Relu's input needs no more than its result."""
    return [
        value
        for span in spans
        for value in span.tensors
        if any(reader in span.readers for reader in value.consumers())
        or (value not in span.moved and kind(sole_reader(value)) != "Relu")
    ]


def while_open(span: Span, value: ir.Value, channels: Measured) -> Channels:
    """Of a gate's input, the values so far below zero that the gate is shut are left out."""
    if (gate := next((gate for gate in span.gates if source(gate) is value), None)) is None:
        return channels[value]
    shut = _SIGMOID_SHUT if kind(gate) == "Sigmoid" else -attribute(gate, "beta", 0.5) / attribute(gate, "alpha", 0.2)
    return replace(channels[value], low=np.maximum(channels[value].low, min(shut, 0)))


def guessed_noise(span: Span, channels: Measured) -> Noise:
    """From the readers' weights alone, as a share of their results' variance. Other tensors are taken to be as dear."""
    tensors: dict[ir.Value, np.ndarray] = {}
    at_best = np.zeros(span.size + 1)
    for reader in span.readers:
        tensor, (gains, variances) = channels[source(reader)], _gains(reader, channels[source(reader)])
        by_channel = np.einsum("goi,go->gi", gains, 1 / variances).ravel() / variances.size / 255**2
        tensors[source(reader)] = tensors.get(source(reader), 0) + by_channel * tensor.width**2
        np.maximum.at(at_best, span.tensors[source(reader)], by_channel * tensor.widths**2)
    for value in (value for value in watched([span]) if value not in tensors):
        tensors[value] = at_best[span.tensors[value]] / np.maximum(_filled(channels[value]), 1 / LARGEST_FACTOR) ** 2
    return Noise(tensors, {node: _weight_noise(node, channels[source(node)], 1.0) for node in span.readers})


def noise_after(span: Span, noise: Noise, factors: np.ndarray, channels: Measured) -> Noise:
    tensors, weights = {}, {}
    for value, by_channel in noise.tensors.items():
        own, widening = span.of_channels(value, factors), 1.0
        if value in channels:
            widening = (tensor := while_open(span, value, channels)).scaled(own).width / (tensor.width or 1)
        tensors[value] = by_channel * (widening / own) ** 2
    for node, power in noise.weights.items():
        before, after = (
            _weight_noise(node, channels[source(node)], each) for each in (1.0, span.of_channels(source(node), factors))
        )
        weights[node] = power * after / (before or 1)
    return Noise(tensors, weights)


def best_factors(span: Span, noise: Noise, channels: Measured) -> np.ndarray | None:
    """None if the span is best left as it is."""
    ideal = _least_noisy(span, {value: each for value, each in noise.tensors.items() if value in channels}, channels)
    # Quarter-octave steps are far coarser than what differs between CPUs.
    choices = (np.round(2 ** (np.round(np.log2(ideal) * power * 4) / 4), 4) for power in POWERS)
    best = min(choices, key=lambda factors: noise_after(span, noise, factors, channels).total)
    return best if (best != 1).any() else None


def _least_noisy(span: Span, tensors: Mapping[ir.Value, np.ndarray], channels: Measured) -> np.ndarray:
    room = 1 + ROOM / math.sqrt(max((channels[value].seen for value in tensors), default=1))
    rows = [
        # A channel that happened to be idle counts as a little under the usual one.
        (
            span.tensors[value],
            np.minimum(_filled(while_open(span, value, channels)) * room, 1),
            np.maximum(each, np.median(each) / 16),
        )
        for value, each in tensors.items()
    ]
    factors = np.ones(span.size + 1)
    for _ in range(ROUNDS):
        gain, cost = np.zeros((2, span.size + 1))
        for places, filled, noise in rows:
            width = np.linalg.norm(filled * factors[places], NORM) / (np.linalg.norm(filled, NORM) or 1) or 1
            shares = filled**NORM / (np.sum((filled * factors[places]) ** NORM) or 1)
            np.add.at(gain, places, width**2 * noise)
            np.add.at(cost, places, width**2 * np.sum(noise / factors[places] ** 2) * shares)
        live = (gain[:-1] > 0) & (cost[:-1] > 0)
        found = (gain[:-1][live] / cost[:-1][live]) ** (1 / (NORM + 2))
        # Only ratios count, unless a tensor also holds the channels of another span.
        least = 1 if any((places < 0).any() for places, _, _ in rows) else found.min(initial=np.inf)
        factors[:-1][live] = np.clip(found / least, 1, LARGEST_FACTOR)
    return factors[:-1]


def _filled(tensor: Channels) -> np.ndarray:
    """The range that each channel needs, as a share of the largest, with zero where it suits the channels best.

    A dead channel needs none.
    """
    below = np.arange(1, 16)[:, None] / 16
    needs = np.maximum(-tensor.low / below, tensor.high / (1 - below))
    need = needs[np.argmin(needs.sum(axis=1))]
    return np.where(need > 1e-6 * need.max(), need / max(need.max(), 1e-30), 0)


def _gains(reader: ir.Node, tensor: Channels) -> tuple[np.ndarray, np.ndarray]:
    """The power that each input passes to each result, as groups x outputs x inputs, and each result's variance."""
    weights, groups = layers.weights(reader), layers.groups(reader)
    grouped = weights.reshape(groups, -1, weights.shape[1], math.prod(weights.shape[2:]))
    gains = np.einsum("goik,goik->goi", grouped, grouped)
    variances = np.einsum("goi,gi->go", gains, tensor.variance.reshape(groups, -1))
    return gains, variances + variances.mean() / LARGEST_FACTOR**2 + 1e-30


def _weight_noise(reader: ir.Node, tensor: Channels, factors: np.ndarray | float) -> float:
    """As a share of its results' variance, once its input is scaled."""
    weights, groups = layers.weights(reader), layers.groups(reader)
    by_input = np.broadcast_to(factors, tensor.variance.shape).reshape(groups, 1, -1)
    largest = np.abs(weights).reshape(groups, -1, weights.shape[1], math.prod(weights.shape[2:])).max(axis=3)
    steps = (largest / by_input.astype(np.float32)).max(axis=2) / 127
    inputs = (tensor.variance.reshape(by_input.shape) * by_input**2).sum(axis=2) * math.prod(weights.shape[2:])
    return float(np.mean(WEIGHT_NOISE * steps**2 * inputs / _gains(reader, tensor)[1]))
