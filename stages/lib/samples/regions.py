"""A part of an image as a sample, for a model that looks at one object at a time."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from stages.lib.samples.resize import Geometry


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
