"""The activation function that follows a tensor, so that its range can serve what comes out of that function."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import attribute, constant, escapes, kind, operand, scalar, sole_reader
from stages.lib.graph.statistics import TensorStatistics
from stages.lib.int8.ranges import Range, Response, choose_range, least_error_range

# Clipping errs always in one direction, and on the strongest activations, so it costs more than its square says.
CLIP_WEIGHT = 4.0
HEAVY_TAIL, HEADROOM = 8, 1.5
_LONGEST_FUNCTION = 12

_erf = np.vectorize(math.erf, otypes=[np.float64])
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": lambda node, a, b: a + b,
    "Mul": lambda node, a, b: a * b,
    "Div": lambda node, a, b: a / b,
    "Relu": lambda node, x: np.maximum(x, 0),
    "LeakyRelu": lambda node, x: np.where(x < 0, x * attribute(node, "alpha", 0.01), x),
    "Clip": lambda node, x, low=None, high=None: np.clip(x, -np.inf if low is None else low, high),
    "Sigmoid": lambda node, x: 0.5 + 0.5 * np.tanh(x / 2),
    "HardSigmoid": lambda node, x: np.clip(x * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5), 0, 1),
    "HardSwish": lambda node, x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Tanh": lambda node, x: np.tanh(x),
    "Softplus": lambda node, x: np.logaddexp(x, 0),
    "Mish": lambda node, x: x * np.tanh(np.logaddexp(x, 0)),
    "Erf": lambda node, x: _erf(x),
    "Gelu": lambda node, x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


def range_of(value: ir.Value, tensor: TensorStatistics, method: str) -> Range:
    if method != "auto":
        return choose_range(method, tensor)
    if value.uses() and all(kind(reader) in ("Gemm", "MatMul") for reader in value.consumers()):
        return _unclipped_range(tensor)
    return least_error_range(tensor, response_to(value), CLIP_WEIGHT)


def _unclipped_range(tensor: TensorStatistics) -> Range:
    """A transformer steers its attention by a few huge values, so those that no sample has shown need room too."""
    low, high = choose_range("minmax", tensor)
    typical = np.sqrt(np.sum(tensor.values**2 * tensor.counts) / max(tensor.counts.sum(), 1))
    room = HEADROOM if max(-low, high) > HEAVY_TAIL * typical else 1
    return low * room, high * room


def function_after(value: ir.Value) -> list[ir.Node]:
    """The nodes, in order, that compute element by element from this tensor and scalars alone."""
    known, nodes = [value], list[ir.Node]()
    for current in known:
        for node in current.consumers():
            if node in nodes or node.graph is not value.graph or kind(node) not in FUNCTIONS:
                continue
            if len(nodes) < _LONGEST_FUNCTION and all(item in known or _is_scalar(item) for item in node.inputs):
                nodes.append(node)
                known.append(node.outputs[0])
    return nodes


def _is_scalar(value: ir.Value | None) -> bool:
    return value is None or scalar(value) is not None


def _prelu_slope(value: ir.Value) -> float | None:
    """The typical slope, if the tensor goes only into a PRelu that is written as Max(x, Conv(x))."""
    readers = {kind(node): node for node in value.consumers()}
    if len(value.uses()) != 2 or set(readers) != {"Conv", "Max"} or escapes(value):
        return None
    conv = readers["Conv"]
    slopes = constant(conv.inputs[1])
    if slopes is None or sole_reader(conv.outputs[0]) is not readers["Max"]:
        return None
    if slopes.size != attribute(conv, "group", 1) or operand(conv, 2) is not None:
        return None
    return float(np.median(np.abs(slopes)))


def response_to(value: ir.Value) -> Response:
    if (slope := _prelu_slope(value)) is not None:
        return lambda values: np.where(values < 0, slope * values, values)[None]
    nodes = function_after(value)
    results = _results(value, nodes)

    def respond(values: np.ndarray) -> np.ndarray:
        known = {value: values}
        with np.errstate(all="ignore"):
            for node in nodes:
                operands = [known[item] if item in known else scalar(item) for item in node.inputs]
                known[node.outputs[0]] = FUNCTIONS[kind(node)](node, *operands)
        return np.nan_to_num(np.stack([known[item] for item in results or [value]]), posinf=1e38, neginf=-1e38)

    return respond


def _results(value: ir.Value, nodes: list[ir.Node]) -> list[ir.Value]:
    tensors = (value, *(node.outputs[0] for node in nodes))
    return [item for item in tensors if escapes(item) or any(reader not in nodes for reader in item.consumers())]
