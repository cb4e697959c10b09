"""Each MIL op as a function of its parameters, by their names in Apple's reference. Floats are all float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stages.lib.graph.one_node import run_node
from stages.targets.coreml.mil import indexing, spatial

Array = np.ndarray
Kernel = Callable[..., Any]


def _unary(function: Kernel) -> Kernel:
    return lambda x: function(x)


def _binary(function: Kernel) -> Kernel:
    return lambda x, y: function(x, y)


def _axes(axes: Array | None) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.atleast_1d(axes).tolist())


def _reduction(function: Kernel) -> Kernel:
    return lambda x, axes=None, keep_dims=False: function(x, axis=_axes(axes), keepdims=bool(keep_dims))


def _extremum(function: Kernel) -> Kernel:
    return lambda x, axis, keep_dims, output_dtype="int32": function(x, axis=axis, keepdims=bool(keep_dims))


def _per_channel(values: Array, x: Array) -> Array:
    return values.reshape([-1] + [1] * (x.ndim - 2))


def _affine(x: Array, gamma: Array | None, beta: Array | None, shape: list[int]) -> Array:
    scaled = x if gamma is None else x * gamma.reshape(shape)
    return scaled if beta is None else scaled + beta.reshape(shape)


def _standardised(x: Array, axes: tuple[int, ...] | None, epsilon: float) -> Array:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def layer_norm(x: Array, axes: Array, epsilon: float, gamma: Array | None = None, beta: Array | None = None) -> Array:
    shape = [length if axis in axes % x.ndim else 1 for axis, length in enumerate(x.shape)]
    return _affine(_standardised(x, _axes(axes), epsilon), gamma, beta, shape)


def instance_norm(x: Array, epsilon: float, gamma: Array | None = None, beta: Array | None = None) -> Array:
    return _affine(_standardised(x, tuple(range(2, x.ndim)), epsilon), gamma, beta, [-1] + [1] * (x.ndim - 2))


def batch_norm(
    x: Array, mean: Array, variance: Array, epsilon: float, gamma: Array | None = None, beta: Array | None = None
) -> Array:
    normal = (x - _per_channel(mean, x)) / np.sqrt(_per_channel(variance, x) + epsilon)
    return _affine(normal, gamma, beta, [-1] + [1] * (x.ndim - 2))


def matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    return (x.swapaxes(-1, -2) if transpose_x else x) @ (y.swapaxes(-1, -2) if transpose_y else y)


def gelu(x: Array, mode: str) -> Array:
    if mode == "SIGMOID_APPROXIMATION":
        return x * sigmoid(1.702 * x)
    return run_node("Gelu", x, approximate={"EXACT": "none", "TANH_APPROXIMATION": "tanh"}[mode])


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def leaky_relu(x: Array, alpha: Array) -> Array:
    return np.maximum(x, 0) + np.minimum(x, 0) * alpha


def classify(probabilities: Array, classes: list[str]) -> list[Any]:
    scores = probabilities.ravel()
    return [classes[scores.argmax()], dict(zip(classes, scores.tolist(), strict=True))]


_UNARY = "abs acos asin atan atanh ceil cos cosh exp exp2 floor logical_not round sign sin sinh sqrt square tan tanh"
_BINARY = "add equal greater greater_equal less less_equal logical_and logical_or logical_xor maximum minimum not_equal"

KERNELS: dict[str, Kernel] = {
    **{name: _unary(getattr(np, name)) for name in _UNARY.split()},
    **{name: _binary(getattr(np, name)) for name in _BINARY.split()},
    **{f"reduce_{name}": _reduction(getattr(np, name)) for name in ("max", "mean", "min", "prod", "sum")},
    "floor_div": _binary(np.floor_divide),
    "mul": _binary(np.multiply),
    "pow": _binary(np.power),
    "real_div": _binary(np.divide),
    "sub": _binary(np.subtract),
    "reduce_argmax": _extremum(np.argmax),
    "reduce_argmin": _extremum(np.argmin),
    # The interpreter gives every result the type that the program declares.
    "cast": lambda x, dtype: x,
    "identity": lambda x: x,
    "clip": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "erf": lambda x: run_node("Erf", x),
    "gelu": gelu,
    "inverse": lambda x, epsilon: 1 / (x + epsilon),
    "leaky_relu": leaky_relu,
    "log": lambda x, epsilon: np.log(x + epsilon),
    "prelu": lambda x, alpha: leaky_relu(x, _per_channel(alpha, x)),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "rsqrt": lambda x, epsilon: 1 / np.sqrt(x + epsilon),
    "select": lambda cond, a, b: np.where(cond, a, b),
    "sigmoid": sigmoid,
    "sigmoid_hard": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "silu": lambda x: x * sigmoid(x),
    "softmax": softmax,
    "softplus": lambda x: np.logaddexp(x, 0),
    "batch_norm": batch_norm,
    "instance_norm": instance_norm,
    "layer_norm": layer_norm,
    "linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "matmul": matmul,
    "classify": classify,
    "avg_pool": partial(spatial.pool, "AveragePool"),
    "conv": spatial.conv,
    "conv_transpose": spatial.conv_transpose,
    "max_pool": partial(spatial.pool, "MaxPool"),
    "pixel_shuffle": spatial.pixel_shuffle,
    "resample": spatial.resample,
    "resize_bilinear": spatial.resize_bilinear,
    "upsample_bilinear": spatial.upsample_bilinear,
    "upsample_nearest_neighbor": spatial.upsample_nearest_neighbor,
    "concat": indexing.concat,
    "cumsum": indexing.cumsum,
    "expand_dims": lambda x, axes: np.expand_dims(x, tuple(axes.tolist())),
    "fill": lambda shape, value: np.full(shape, value),
    "gather": indexing.gather,
    "gather_along_axis": indexing.gather_along_axis,
    "gather_nd": indexing.gather_nd,
    "pad": indexing.pad,
    "reshape": lambda x, shape: x.reshape(shape),
    "reverse": lambda x, axes=None: np.flip(x, _axes(axes)),
    "scatter_along_axis": indexing.scatter_along_axis,
    "scatter_nd": indexing.scatter_nd,
    "slice_by_index": indexing.slice_by_index,
    "split": indexing.split,
    "squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes)),
    "stack": lambda values, axis: np.stack(values, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "topk": indexing.topk,
    "transpose": lambda x, perm: x.transpose(perm),
}

# Their results hold only values that their inputs held, so there is nothing to round.
MOVES = frozenset({
    "concat", "expand_dims", "gather", "gather_along_axis", "gather_nd", "identity", "max_pool", "pixel_shuffle",
    "reduce_max", "reduce_min", "relu", "reshape", "reverse", "slice_by_index", "split", "squeeze", "stack", "tile",
    "topk", "transpose", "upsample_nearest_neighbor",
})  # fmt: skip
