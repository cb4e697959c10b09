"""An input that takes an image: from decoded pixels to its tensor, and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.preprocess import Preprocess
from stages.lib.samples.decode import fit_to_input
from stages.lib.samples.resize import Geometry, fit

_CHANNEL_ORDERS: dict[str, slice | list[int]] = {"bgr": slice(None, None, -1), "bgra": [2, 1, 0, 3]}
_COLOR_KEYS = {1: "`color: gray`", 3: "`color: rgb` or `bgr`", 4: "`color: rgba` or `bgra`"}


@dataclass(frozen=True)
class ImageInput:
    name: str
    layout: str
    size: list[int]
    channels: int
    dtype: str
    shape: list[int]
    color: str
    preprocess: Preprocess

    @property
    def is_float(self) -> bool:
        return np.dtype(self.dtype).kind == "f"

    @property
    def channels_first(self) -> bool:
        return self.layout.endswith("chw")

    def fit(self, image: np.ndarray) -> tuple[np.ndarray, Geometry]:
        """From an RGB or RGBA image to pixels of the input's size and colour order, with the channels last."""
        self._check_settings()
        pixels, geometry = fit(image, self.size, self.preprocess)
        if self.color == "gray":
            return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None], geometry
        return pixels[..., _CHANNEL_ORDERS.get(self.color, slice(None))], geometry

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        ordered = pixels.transpose(2, 0, 1) if self.channels_first else pixels
        if not self.is_float:
            return fit_to_input(ordered, vars(self))
        tensor = np.empty(self.shape, np.float32)
        tensor[...] = ordered
        per_channel = (-1, 1, 1) if self.channels_first else (-1,)
        tensor -= np.array(self.preprocess.mean, np.float32).reshape(per_channel)
        tensor /= np.array(self.preprocess.std, np.float32).reshape(per_channel)
        return tensor.astype(self.dtype, copy=False)

    def denormalise(self, tensor: np.ndarray) -> np.ndarray:
        """The first image of the batch, as height x width x channels in 0-255. It is not rounded."""
        first = tensor[0] if tensor.ndim == 4 else tensor
        pixels = first.transpose(1, 2, 0) if self.channels_first else first
        if not self.is_float:
            return pixels
        return pixels * np.array(self.preprocess.std, np.float32) + np.array(self.preprocess.mean, np.float32)

    def _check_settings(self) -> None:
        mean, std = self.preprocess.mean, self.preprocess.std
        if self.channels != (1 if self.color == "gray" else len(self.color)):
            remedy = _COLOR_KEYS.get(self.channels, "`function`")
            raise UserError(
                f"the input {self.name!r} has {self.channels} channel(s). Under `preprocess`, set {remedy}."
            )
        if not {np.size(mean), np.size(std)} <= {1, self.channels}:
            raise UserError(
                f"the input {self.name!r} has {self.channels} channel(s), so `preprocess.mean` and `std` do not fit "
                "it. To normalise each input in its own way, use `preprocess.function`."
            )
        if not self.is_float and (np.any(mean) or not np.isin(std, (1, 255)).all()):
            raise UserError(
                f"the input {self.name!r} is {self.dtype}, so it takes pixels as they are and the graph "
                "normalises them. Remove `mean` and `std` from `preprocess`."
            )


def image_inputs(interface: Mapping[str, Any], preprocess: Preprocess) -> dict[str, ImageInput]:
    """By name, with the first one first. Among several, one with a single channel is gray whatever `color` says."""
    images = interface.get("images") or [image for image in [interface["image"]] if image]
    shapes = {spec["name"]: spec["shape"] for spec in interface["inputs"]}
    return {
        image["name"]: ImageInput(
            **image,
            shape=shapes[image["name"]],
            color="gray" if len(images) > 1 and image["channels"] == 1 else preprocess.color,
            preprocess=preprocess,
        )
        for image in images
    }
