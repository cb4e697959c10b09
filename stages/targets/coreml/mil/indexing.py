"""The MIL ops that move data about."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray
Flags = Sequence[bool] | None

_SCATTERS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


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
