"""Each op of MIL, the language of Core ML's programs, as a function of its parameters.

They have their names in Apple's reference, and floats are all float32. ONNX Runtime does the heavy ones.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stages.lib.graph.one_node import run_node

Array = np.ndarray
Flags = Sequence[bool] | None

_SCATTERS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
Kernel = Callable[..., Any]


def _checked(indices: Array, validate_indices: bool | None) -> Array:
    """The ops of iOS 17, which are those with `validate_indices`, leave a negative index undefined."""
    if validate_indices is not None and indices.min() < 0:
        raise NotImplementedError("a negative index")
    return indices.astype(np.intp)


def gather(x: Array, indices: Array, axis: int, batch_dims: int = 0, validate_indices: bool | None = None) -> Array:
    if batch_dims:
        raise NotImplementedError("batch_dims")
    return np.take(x, _checked(indices, validate_indices), axis)


def gather_along_axis(x: Array, indices: Array, axis: int, validate_indices: bool | None = None) -> Array:
    return np.take_along_axis(x, _checked(indices, validate_indices), axis)


def gather_nd(x: Array, indices: Array, batch_dims: int = 0, validate_indices: bool | None = None) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[(*batch, *np.moveaxis(_checked(indices, validate_indices), -1, 0))]


def scatter_nd(data: Array, indices: Array, updates: Array, mode: str, validate_indices: bool | None = None) -> Array:
    result, places = data.copy(), tuple(np.moveaxis(_checked(indices, validate_indices), -1, 0))
    if mode == "update":
        result[places] = updates
    else:
        _SCATTERS[mode].at(result, places, updates)
    return result


def scatter_along_axis(indices: Array, axis: int, **rest: Any) -> Array:
    places = np.indices(indices.shape)
    places[axis] = indices
    return scatter_nd(indices=np.moveaxis(places, 0, -1), **rest)


def slice_by_index(
    x: Array,
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Flags = None,
    end_mask: Flags = None,
    squeeze_mask: Flags = None,
) -> Array:
    parts: list[Any] = []
    for axis in range(x.ndim):
        no_begin, no_end, dropped = (mask is not None and mask[axis] for mask in (begin_mask, end_mask, squeeze_mask))
        start, stop = None if no_begin else begin[axis], None if no_end else end[axis]
        parts.append(start or 0 if dropped else slice(start, stop, 1 if stride is None else stride[axis]))
    return x[tuple(parts)]


def split(x: Array, axis: int, num_splits: int | None = None, split_sizes: Array | None = None) -> list[Array]:
    return np.split(x, int(num_splits or 0) if split_sizes is None else np.cumsum(split_sizes)[:-1], axis)


def concat(values: Sequence[Array], axis: int, interleave: bool = False) -> Array:
    joined = np.concatenate([np.atleast_1d(value) for value in values], axis)
    return np.stack(values, axis % joined.ndim + 1).reshape(joined.shape) if interleave else joined


def pad(x: Array, pad: Array, mode: str, constant_val: float) -> Array:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + pad.reshape(-1, 2).tolist()
    if mode == "constant":
        return np.pad(x, widths, constant_values=constant_val)
    return np.pad(x, widths, "reflect") if mode == "reflect" else np.pad(x, widths, "edge")


def topk(
    x: Array,
    k: int,
    axis: int,
    ascending: bool,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> list[Array]:
    indices = np.argsort(x if ascending else -x, axis, kind="stable").take(range(k), axis)
    return [np.take_along_axis(x, indices, axis), indices][: 2 if return_indices else 1]


def cumsum(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    return sums - x if exclusive else sums


def linear_weights(source: int, result: int, align_corners: bool) -> np.ndarray:
    """Core ML's bilinear resize along one axis, by its reference, as a matrix with a row for each output position."""
    index = np.arange(result)
    points = index * (source - 1) / max(result - 1, 1) if align_corners else (index + 0.5) * source / result - 0.5
    distances = np.abs(np.clip(points, 0, source - 1)[:, None] - np.arange(source))
    return np.maximum(1 - distances, 0).astype(np.float32)


def repeat_weights(source: int, result: int) -> np.ndarray:
    """Nearest neighbours, for a whole factor."""
    return np.repeat(np.eye(source, dtype=np.float32), result // source, axis=0)


def _padding(pad_type: str, pad: Array | None) -> dict[str, Any]:
    if pad_type == "custom":
        assert pad is not None
        return {"pads": [*pad[0::2].tolist(), *pad[1::2].tolist()]}
    return {"auto_pad": {"valid": "VALID", "same": "SAME_UPPER", "same_lower": "SAME_LOWER"}[pad_type]}


def conv(
    x: Array,
    weight: Array,
    strides: Array,
    dilations: Array,
    groups: int,
    pad_type: str,
    pad: Array | None = None,
    bias: Array | None = None,
    op_type: str = "Conv",
) -> Array:
    settings = {"strides": strides.tolist(), "dilations": dilations.tolist(), "group": int(groups)}
    return run_node(op_type, x, weight, bias, **settings, **_padding(pad_type, pad))


def conv_transpose(output_shape: Array | None = None, **rest: Any) -> Array:
    result = conv(op_type="ConvTranspose", **rest)
    if rest["pad_type"] not in ("custom", "valid") or (
        output_shape is not None and (output_shape != result.shape).any()
    ):
        raise NotImplementedError("padding that follows from the output's shape")
    return result


def pool(
    op_type: str,
    x: Array,
    kernel_sizes: Array,
    strides: Array,
    pad_type: str,
    pad: Array | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Array:
    settings = {"kernel_shape": kernel_sizes.tolist(), "strides": strides.tolist(), "ceil_mode": int(ceil_mode)}
    if op_type == "AveragePool":
        settings["count_include_pad"] = int(not exclude_padding_from_average)
    return run_node(op_type, x, **settings, **_padding(pad_type, pad))


def resample(
    x: Array,
    coordinates: Array,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Array:
    # ONNX mirrors about the corner pixels' centres if those are aligned, and about their edges if not.
    paddings = {"constant": "zeros", "border": "border", "reflection" if align_corners else "symmetric": "reflection"}
    if padding_mode not in paddings or padding_value or coordinates_mode != "normalized_minus_one_to_one":
        raise NotImplementedError(f"{coordinates_mode} coordinates with {padding_mode} padding")
    mode = {"bilinear": "linear", "nearest": "nearest"}[sampling_mode]
    settings = {"mode": mode, "padding_mode": paddings[padding_mode], "align_corners": int(align_corners)}
    return run_node("GridSample", x, coordinates, **settings)


def upsample_nearest_neighbor(x: Array, scale_factor_height: float, scale_factor_width: float) -> Array:
    if scale_factor_height % 1 or scale_factor_width % 1:
        raise NotImplementedError("a factor that is not whole")
    return x.repeat(int(scale_factor_height), -2).repeat(int(scale_factor_width), -1)


def resize_bilinear(x: Array, target_size_height: int, target_size_width: int, sampling_mode: str) -> Array:
    if sampling_mode not in ("STRICT_ALIGN_CORNERS", "UNALIGN_CORNERS"):
        raise NotImplementedError(f"the sampling mode {sampling_mode}")
    rows, columns = (
        linear_weights(source, int(result), sampling_mode == "STRICT_ALIGN_CORNERS")
        for source, result in zip(x.shape[-2:], (target_size_height, target_size_width), strict=True)
    )
    return rows @ x @ columns.T


def upsample_bilinear(
    x: Array,
    scale_factor_height: float,
    scale_factor_width: float,
    align_corners: bool,
    half_pixel_centers: bool | None = None,
) -> Array:
    if half_pixel_centers is not None and half_pixel_centers == align_corners:
        raise NotImplementedError("`half_pixel_centers` equal to `align_corners`")
    height, width = math.floor(x.shape[-2] * scale_factor_height), math.floor(x.shape[-1] * scale_factor_width)
    return resize_bilinear(x, height, width, "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS")


def pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    return run_node("DepthToSpace", x, blocksize=int(upscale_factor), mode="CRD")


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
    "avg_pool": partial(pool, "AveragePool"),
    "conv": conv,
    "conv_transpose": conv_transpose,
    "max_pool": partial(pool, "MaxPool"),
    "pixel_shuffle": pixel_shuffle,
    "resample": resample,
    "resize_bilinear": resize_bilinear,
    "upsample_bilinear": upsample_bilinear,
    "upsample_nearest_neighbor": upsample_nearest_neighbor,
    "concat": concat,
    "cumsum": cumsum,
    "expand_dims": lambda x, axes: np.expand_dims(x, tuple(axes.tolist())),
    "fill": lambda shape, value: np.full(shape, value),
    "gather": gather,
    "gather_along_axis": gather_along_axis,
    "gather_nd": gather_nd,
    "pad": pad,
    "reshape": lambda x, shape: x.reshape(shape),
    "reverse": lambda x, axes=None: np.flip(x, _axes(axes)),
    "scatter_along_axis": scatter_along_axis,
    "scatter_nd": scatter_nd,
    "slice_by_index": slice_by_index,
    "split": split,
    "squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes)),
    "stack": lambda values, axis: np.stack(values, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "topk": topk,
    "transpose": lambda x, perm: x.transpose(perm),
}

# Their results hold only values that their inputs held, so there is nothing to round.
MOVES = frozenset({
    "concat", "expand_dims", "gather", "gather_along_axis", "gather_nd", "identity", "max_pool", "pixel_shuffle",
    "reduce_max", "reduce_min", "relu", "reshape", "reverse", "slice_by_index", "split", "squeeze", "stack", "tile",
    "topk", "transpose", "upsample_nearest_neighbor",
})  # fmt: skip
