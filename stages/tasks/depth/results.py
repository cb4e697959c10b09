"""One image's result: its `depth`, as a 16-bit PNG in a data URI, whose black is `lowest` and whose white `highest`."""

from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding, relative_error
from stages.lib.scoring.maps import map_on_source, planes
from stages.lib.scoring.pictures import data_uri, from_data_uri

WHITE = 65535


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    values, (left, top, right, bottom) = on_source(depth_map(outputs, decoding), geometry, decoding)
    lowest, highest = float(values.min()), float(values.max())
    levels = np.rint((values.astype(np.float64) - lowest) * (WHITE / (highest - lowest or 1))).astype(np.uint16)
    place = {"left": left, "top": top, "width": right - left, "height": bottom - top}
    return place | {"lowest": lowest, "highest": highest, "depth": data_uri(levels, "png")}


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    """Both the distances themselves and their relief, which can be small beside them."""
    first, second = (
        side["lowest"] + from_data_uri(side["depth"]) * ((side["highest"] - side["lowest"]) / WHITE)
        for side in (expected, given)
    )
    if first.shape != second.shape:
        return 1.0
    return max(relative_error(first, second), relative_error(first - first.mean(), second - second.mean()) / 2)


def depth_map(outputs: Arrays, decoding: Decoding) -> np.ndarray:
    value = decoding.one_array(outputs, "A depth task")
    maps = planes(value, decoding.input_size)
    if maps is None or len(maps) > 1 or min(maps.shape[1:]) < 2:
        raise UserError(
            f"A depth task needs one map, and the output has shape {list(value.shape)}. "
            "Change `task.type`, or reshape it in a `task.function`."
        )
    return np.nan_to_num(maps[0].astype(np.float32), posinf=1e30, neginf=-1e30)


def on_source(
    plane: np.ndarray, geometry: Geometry, decoding: Decoding
) -> tuple[np.ndarray, tuple[int, int, int, int]]:
    """With a value for each pixel of the part of the image that the model saw, and the corners of that part."""
    height, width = decoding.input_size
    left, top, right, bottom = geometry.to_source(np.array([0, 0, width, height])).round().astype(int).tolist()
    window = left, top, max(right, left + 1), max(bottom, top + 1)
    return map_on_source(plane, (height, width), geometry, window), window
