"""Fits an image, or a region of it, to the model's input, and remembers how, so that boxes can be mapped back."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.declare.preprocess import Preprocess
from stages.lib.samples.decode import MAX_PIXELS, BadSample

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
        top, left = -((new_height - to_height) // 2), -((new_width - to_width) // 2)
        scaled = scaled[-top : to_height - top, -left : to_width - left]
    elif preprocess.resize == "letterbox":
        if preprocess.align == "center":
            top, left = (to_height - new_height) // 2, (to_width - new_width) // 2
        canvas = np.full((to_height, to_width, image.shape[2]), preprocess.pad, np.uint8)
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
        return round(height * short_side / min(height, width)), round(width * short_side / min(height, width))
    return max(size[0], height * size[1] // width), max(size[1], width * size[0] // height)


def _resize(image: np.ndarray, height: int, width: int, interpolation: str) -> np.ndarray:
    if image.shape[:2] == (height, width):
        return image
    if interpolation in _PILLOW and image.shape[2] == 4:
        # Pillow would take the fourth channel for transparency, and weight the colours by it.
        planes = (Image.fromarray(image[..., channel]) for channel in range(4))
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


def crop_region(image: np.ndarray, region: Sequence[float], shape: Sequence[int] | None) -> tuple[np.ndarray, Geometry]:
    """What lies outside the image is black. With `shape`, the region first grows to those proportions."""
    x, y = (region[0] + region[2]) / 2, (region[1] + region[3]) / 2
    width, height = region[2] - region[0], region[3] - region[1]
    if shape:
        width, height = max(width, height * shape[1] / shape[0]), max(height, width * shape[0] / shape[1])
    left, top = round(x - width / 2), round(y - height / 2)
    part = Image.fromarray(image).crop((left, top, left + max(1, round(width)), top + max(1, round(height))))
    return np.asarray(part), Geometry(image.shape[1], image.shape[0], offset=(-left, -top))


def chained(cropping: Geometry, fitting: Geometry) -> Geometry:
    """From the whole image to the model's input."""
    x, y = (cropping.offset[axis] * fitting.scale[axis] + fitting.offset[axis] for axis in (0, 1))
    return Geometry(cropping.width, cropping.height, fitting.scale, (x, y))
