"""One image's result: the `picture` that the model made, as a PNG in a data URI, with its `width` and `height`."""

from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding, relative_error
from stages.lib.scoring.pictures import as_picture, channels_last, data_uri, from_data_uri
from stages.tasks.image.settings import ImageTask


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding[ImageTask]) -> dict[str, Any]:
    picture = as_picture(scaled_picture(outputs, decoding) * 255, decoding.color)
    return {"width": picture.shape[1], "height": picture.shape[0], "picture": data_uri(picture, "png")}


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    first, second = (from_data_uri(side["picture"]) for side in (expected, given))
    return relative_error(first, second) if first.shape == second.shape else 1.0


def scaled_picture(outputs: Arrays, decoding: Decoding[ImageTask]) -> np.ndarray:
    """Height x width x channels, with black at 0 and white at 1. It is not clipped."""
    value, (low, high) = decoding.one_array(outputs, "An image task"), map(float, decoding.task.range)
    picture = channels_last(value)
    if picture is None:
        raise UserError(
            f"An image task needs a picture, and the output has shape {list(value.shape)}. "
            "Change `task.type`, or reshape it in a `task.function`."
        )
    scaled = (picture.astype(np.float32, copy=False) - low) / (high - low)
    return scaled if np.isfinite(scaled).all() else np.nan_to_num(scaled)
