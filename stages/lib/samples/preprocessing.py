"""From an image's pixels to the tensor of an input, and back.

The image, or a region of it, is fitted to the input's size and normalised. A `Geometry` remembers how it was fitted, so
that boxes can be mapped back.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.declare.preprocess import Preprocess
from stages.lib.samples.decode import MAX_PIXELS, BadSample, fit_to_input

_OPENCV = {
    "nearest": cv2.INTER_NEAREST,
    "linear": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
    "cubic": cv2.INTER_CUBIC,
    "lanczos": cv2.INTER_LANCZOS4,
}
_PILLOW = {
    "pil-bilinear": Image.Resampling.BILINEAR,
    "pil-bicubic": Image.Resampling.BICUBIC,
    "pil-lanczos": Image.Resampling.LANCZOS,
}
_CHANNEL_ORDERS: dict[str, slice | list[int]] = {"bgr": slice(None, None, -1), "bgra": [2, 1, 0, 3]}
GRAY_WEIGHTS = (0.299, 0.587, 0.114)
_COLOR_KEYS = {1: "`color: gray`", 3: "`color: rgb` or `bgr`", 4: "`color: rgba` or `bgra`"}


@dataclass(frozen=True)
class Geometry:
    """input pixel = source pixel * scale + offset, for x and for y."""

    width: int
    height: int
    scale: tuple[float, float] = (1.0, 1.0)
    offset: tuple[float, float] = (0.0, 0.0)

    def to_input(self, boxes: np.ndarray) -> np.ndarray:
        return boxes * np.tile(self.scale, 2) + np.tile(self.offset, 2)

    def to_source(self, boxes: np.ndarray) -> np.ndarray:
        """Rows of x1, y1, x2, y2, clipped to the image."""
        moved = (boxes - np.tile(self.offset, 2)) / np.tile(self.scale, 2)
        return moved.clip(0, [self.width, self.height] * 2)


def fit(image: np.ndarray, size: Sequence[int], preprocess: Preprocess) -> tuple[np.ndarray, Geometry]:
    (height, width), (to_height, to_width) = image.shape[:2], size
    new_height, new_width = _scaled_size(height, width, size, preprocess)
    if new_height * new_width > MAX_PIXELS:
        raise BadSample(f"at {width} x {height} pixels, it is too narrow to crop")
    scaled = _resize(image, new_height, new_width, preprocess.interpolation)

    top = left = 0
    if preprocess.resize == "crop":
        if new_height < to_height or new_width < to_width:
            raise UserError(
                f"`preprocess.short_side` is {preprocess.short_side}, too small to crop {to_height} x {to_width} "
                f"from. Make it at least {max(size)}."
            )
        # As torchvision's CenterCrop does it, with a half rounded to the even number.
        top, left = -round((new_height - to_height) / 2), -round((new_width - to_width) / 2)
        scaled = scaled[-top : to_height - top, -left : to_width - left]
    elif preprocess.resize == "letterbox":
        if preprocess.align == "center":
            top, left = (to_height - new_height) // 2, (to_width - new_width) // 2
        canvas = np.full((to_height, to_width, image.shape[2]), preprocess.pad, image.dtype)
        canvas[top : top + new_height, left : left + new_width] = scaled
        scaled = canvas
    return scaled, Geometry(width, height, (new_width / width, new_height / height), (left, top))


def _scaled_size(height: int, width: int, size: Sequence[int], preprocess: Preprocess) -> tuple[int, int]:
    if preprocess.resize == "stretch":
        return size[0], size[1]
    if preprocess.resize == "letterbox":
        scale = min(size[0] / height, size[1] / width)
        return max(1, round(height * scale)), max(1, round(width * scale))
    if short_side := preprocess.short_side:
        return height * short_side // min(height, width), width * short_side // min(height, width)
    return max(size[0], height * size[1] // width), max(size[1], width * size[0] // height)


def _resize(image: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    if image.shape[:2] == (height, width):
        return image
    if interpolation in _PILLOW and (image.shape[2] == 4 or image.dtype != np.uint8):
        # Pillow would weight the colours by a fourth channel, and has no colour image of floats.
        planes = (Image.fromarray(image[..., channel]) for channel in range(image.shape[2]))
        return np.dstack([np.asarray(plane.resize((width, height), _PILLOW[interpolation])) for plane in planes])
    if interpolation in _PILLOW:
        return np.asarray(Image.fromarray(image).resize((width, height), _PILLOW[interpolation]))
    # Intel's IPP picks its code by CPU, and rounds differently from OpenCV's own. The switch is one for each thread.
    used_ipp = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)
    try:
        return cv2.resize(image, (width, height), interpolation=_OPENCV[interpolation])
    finally:
        cv2.ipp.setUseIPP(used_ipp)


def in_8_bits(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels).clip(0, 255).astype(np.uint8)


def crop_region(image: np.ndarray, region: Sequence[float], shape: Sequence[int] | None) -> tuple[np.ndarray, Geometry]:
    """What lies outside the image is black. With `shape`, the region first grows to those proportions."""
    x, y = (region[0] + region[2]) / 2, (region[1] + region[3]) / 2
    width, height = region[2] - region[0], region[3] - region[1]
    if shape:
        width, height = max(width, height * shape[1] / shape[0]), max(height, width * shape[0] / shape[1])
    left, top = round(x - width / 2), round(y - height / 2)
    part = np.zeros((max(1, round(height)), max(1, round(width)), image.shape[2]), image.dtype)
    inside = image[max(top, 0) : max(top + part.shape[0], 0), max(left, 0) : max(left + part.shape[1], 0)]
    part[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return part, Geometry(image.shape[1], image.shape[0], offset=(-left, -top))


def chained(cropping: Geometry, fitting: Geometry) -> Geometry:
    """From the whole image to the model's input."""
    x, y = (cropping.offset[axis] * fitting.scale[axis] + fitting.offset[axis] for axis in (0, 1))
    return Geometry(cropping.width, cropping.height, fitting.scale, (x, y))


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
        """Brings an RGB or RGBA image to the input's size."""
        self._check_settings()
        return fit(image, self.size, self.preprocess)

    def in_color(self, pixels: np.ndarray) -> np.ndarray:
        """From RGB or RGBA to the input's channels, which stay last."""
        if self.color == "gray":
            return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        return pixels[..., _CHANNEL_ORDERS.get(self.color, slice(None))]

    def as_rgb(self, pixels: np.ndarray) -> np.ndarray:
        """From the input's channels to [1, height, width, 3]."""
        ordered = pixels[..., _CHANNEL_ORDERS.get(self.color, slice(None))]
        return np.array(np.broadcast_to(ordered, (1, *pixels.shape[:2], 3)), order="C")

    def pixels_in(self, tensor: np.ndarray) -> np.ndarray:
        """The nearest 8-bit pixels to what `denormalise` gives."""
        return in_8_bits(self.denormalise(tensor))

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        ordered = pixels.transpose(2, 0, 1) if self.channels_first else pixels
        if not self.is_float:
            return fit_to_input(ordered if pixels.dtype == np.uint8 else self._whole_numbers(ordered), vars(self))
        tensor = np.empty(self.shape, np.float32)
        tensor[...] = ordered
        per_channel = (-1, 1, 1) if self.channels_first else (-1,)
        tensor -= np.array(self.preprocess.mean, np.float32).reshape(per_channel)
        tensor /= np.array(self.preprocess.std, np.float32).reshape(per_channel)
        return tensor.astype(self.dtype, copy=False)

    def _whole_numbers(self, levels: np.ndarray) -> np.ndarray:
        """Of an image with over 8 bits. An input of 16 bits takes them all, unless `white` gives another scale."""
        limits, is_full = np.iinfo(self.dtype), self.dtype == "uint16" and not self.preprocess.white
        return np.rint(levels.astype(np.float64) * (257 if is_full else 1)).clip(limits.min, limits.max)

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
    images = interface["images"]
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
