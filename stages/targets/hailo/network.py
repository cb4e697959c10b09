"""The parsed network's inputs and outputs: which ONNX tensor each one is, and how its axes lie on the chip."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from stages.lib.step.files import read_json, write_json

NETWORK = "network.json"


class End(TypedDict):
    """An input or an output of the body, before the SDK has parsed it."""

    node: str
    """The name by which the SDK knows it."""
    tensor: str
    shape: list[int]
    dtype: str
    channels_last: bool
    op: str | None
    """For an output: the operator that computes it."""


@dataclass(frozen=True)
class Port:
    layer: str
    """Hailo's name, which is also the stream's name in HailoRT."""
    index: int
    """Its place among the emulator's inputs or outputs."""
    tensor: str
    shape: list[int]
    """The shape in the ONNX graph, with its batch of 1."""
    dtype: str
    axes: list[int]
    """The ONNX's axes, in the order in which the chip holds them."""
    chip_shape: list[int]
    """The shape of one sample on the chip."""
    op: str | None = None
    """For an output: the operator that computes it."""

    @property
    def bare_layer(self) -> str:
        """The layer's name without the network's prefix, as model scripts usually write it."""
        return self.layer.rpartition("/")[2]

    def to_chip(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.transpose(self.axes).reshape(self.chip_shape)

    def chip_input(self, array: np.ndarray, is_pixels: bool) -> np.ndarray:
        """One sample as the SDK and HailoRT take it. Pixels are laid out that way already."""
        return array if is_pixels else self.to_chip(array).astype(np.uint8 if array.dtype == np.uint8 else np.float32)

    def from_chip(self, sample: np.ndarray) -> np.ndarray:
        return from_chip(sample, self.shape, self.axes).astype(self.dtype, order="C")


def from_chip(sample: np.ndarray, shape: list[int], axes: list[int]) -> np.ndarray:
    return sample.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))


@dataclass(frozen=True)
class Network:
    inputs: list[Port]
    outputs: list[Port]
    cut: dict[str, Any]

    @classmethod
    def load(cls, folder: Path) -> "Network":
        record = read_json(folder / NETWORK)
        inputs, outputs = ([Port(**port) for port in record[side]] for side in ("inputs", "outputs"))
        return cls(inputs, outputs, record["cut"])

    def save(self, folder: Path) -> None:
        write_json(folder / NETWORK, asdict(self))


def dataset(inputs: list[Port], arrays: list[np.ndarray]) -> np.ndarray | dict[str, np.ndarray]:
    """Turns one batch for each input into the form that the SDK takes: an array, or a dict of them."""
    if len(inputs) == 1:
        return arrays[0]
    return {port.layer: array for port, array in zip(inputs, arrays, strict=True)}
