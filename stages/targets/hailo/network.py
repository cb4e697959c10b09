"""The parsed network's inputs and outputs: which ONNX tensor each one is, and how its axes lie on the chip."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.core.files import read_json, write_json

NETWORK = "network.json"


@dataclass(frozen=True)
class Port:
    layer: str
    """Hailo's name, which is also the stream's name in HailoRT."""
    index: int
    """Its place among the emulator's inputs or outputs."""
    tensor: str
    shape: list[int]
    """In the ONNX, with the batch of 1."""
    dtype: str
    axes: list[int]
    """The ONNX's axes, in the order in which the chip holds them."""
    chip_shape: list[int]
    """Of one sample."""
    op: str | None = None
    """Of an output: the op that makes it."""

    @property
    def bare_layer(self) -> str:
        """Without the network's name, as model scripts usually have it."""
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
    """The form in which the SDK takes samples, from one batch for each input."""
    if len(inputs) == 1:
        return arrays[0]
    return {port.layer: array for port, array in zip(inputs, arrays, strict=True)}
