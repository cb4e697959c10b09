"""A model's inputs and outputs, as `prepare` describes them in interface.json, and seeded random values that fit them.

Those probes serve to check that two graphs give the same outputs. They are never used to calibrate.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from stages.lib.step.predictor import Arrays


class _Tensor(TypedDict):
    name: str
    dtype: str


class _InputWithShape(_Tensor):
    shape: list[int]


class InputSpec(_InputWithShape, total=False):
    value: Any
    """The constant that `inputs` in params.yaml gives it, as nested lists."""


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
        spec["name"]: np.array(spec["value"], dtype=spec["dtype"]).reshape(spec["shape"])
        for spec in interface["inputs"]
        if "value" in spec
    }


def probe_feeds(interface: Mapping[str, Any], seed: int = 0, shapes: Mapping[str, list[int]] | None = None) -> Arrays:
    """`shapes` replaces the interface's shapes, for a graph with open axes."""
    random = np.random.default_rng(seed)
    feeds = constant_feeds(interface)
    for spec in interface["inputs"]:
        shape = shapes[spec["name"]] if shapes else spec["shape"]
        if spec["name"] in feeds:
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
