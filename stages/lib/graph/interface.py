"""A model's inputs and outputs, as `prepare` describes them in interface.json, and seeded random values that fit them.

Those probes serve to check that two graphs give the same outputs. They are never used to calibrate.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from stages.lib.step.predictor import Arrays

# Each run of this many samples takes a value from each of as many equal parts of a range.
_STRATA = 8


class _Tensor(TypedDict):
    name: str
    dtype: str


class _InputWithShape(_Tensor):
    shape: list[int]


# `value` is a constant as nested lists, the middle of a `range`, or the 0 that a state starts at.
_InputValue = TypedDict("_InputValue", {"value": Any, "range": list[Any], "from": str}, total=False)


class InputSpec(_InputWithShape, _InputValue):
    pass


class OutputSpec(_Tensor):
    shape: list[int | None] | None
    """None stands for a size, or a rank, that depends on the data."""


class ImageSpec(_Tensor):
    layout: str
    size: list[int]
    """Height and width."""
    channels: int


class OpenAxes(TypedDict):
    axes: list[str]
    axis_names: dict[str, list[str | None]]
    """For each input and output, what the source calls its axes."""
    other_shapes: dict[str, list[int]]
    """Input shapes that differ in every open axis, for checking that a graph really takes another size."""


class Interface(TypedDict):
    inputs: list[InputSpec]
    outputs: list[OutputSpec]
    picked: list[str]
    """The outputs whose rows a TopK or an NMS chooses."""
    batch: int
    images: list[ImageSpec]
    image: ImageSpec | None
    """The first of `images`."""
    open_in_source: list[str]
    """Which of batch, height and width are dynamic in the source."""
    open: OpenAxes | None
    """Set only for the graph that keeps `open_axes` open."""


def constant_feeds(interface: Mapping[str, Any]) -> Arrays:
    """The inputs that params.yaml gives a value."""
    return {
        spec["name"]: np.array(np.broadcast_to(spec["value"], spec["shape"]), spec["dtype"], order="C")
        for spec in interface["inputs"]
        if "value" in spec
    }


def value_in_range(spec: Mapping[str, Any], index: int, place: int = 0) -> np.ndarray:
    """For one sample: both ends first, and then evenly spread. `place` tells several such inputs apart."""
    low, high = np.broadcast_arrays(*(np.array(end, np.float64) for end in spec["range"]))
    starts = np.random.default_rng([place, index // _STRATA]).random(low.shape)
    order = np.random.default_rng([place, index // _STRATA, 1]).permuted(np.indices((_STRATA, *low.shape))[0], axis=0)
    shares = index if index < 2 else (order[index % _STRATA] + starts) / _STRATA
    value = (low + shares * (high - low)).clip(low, high)
    return value if np.dtype(spec["dtype"]).kind == "f" else np.rint(value)


def probe_feeds(interface: Mapping[str, Any], seed: int = 0, shapes: Mapping[str, list[int]] | None = None) -> Arrays:
    """`shapes` replaces the interface's shapes, for a graph with open axes."""
    random = np.random.default_rng(seed)
    feeds = constant_feeds(interface)
    for spec in interface["inputs"]:
        shape = shapes[spec["name"]] if shapes else spec["shape"]
        if "range" in spec:
            feeds[spec["name"]] = np.array(np.broadcast_to(value_in_range(spec, seed + 2), shape), spec["dtype"])
            continue
        if spec["name"] in feeds and "from" not in spec:
            feeds[spec["name"]] = np.resize(feeds[spec["name"]], shape)
            continue
        dtype = np.dtype(spec["dtype"])
        values: np.ndarray
        if dtype.kind == "f":
            values = random.random(shape, dtype=np.float32)
        else:
            # Wider integers may be indices, and only 0 and 1 are sure to be in range.
            values = random.integers(0, 256 if dtype == np.uint8 else 2, shape)
        feeds[spec["name"]] = np.asarray(values).astype(dtype)
    return feeds
