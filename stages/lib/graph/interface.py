"""The content of interface.json, in which `prepare` describes a model's inputs and outputs."""

from typing import Any, TypedDict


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
