"""Small pictures for the report, as data URIs."""

import base64
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from stages.lib.page.colors import COLORS
from stages.lib.samples.samples import Sample
from stages.lib.scoring.pixels import as_picture, channels_last

LONGEST_SIDE = 320
JPEG_QUALITY = 80
LAYER_OPACITY = 150


def data_uri(picture: np.ndarray) -> str:
    height, width = picture.shape[:2]
    scale = LONGEST_SIDE / max(height, width)
    if scale < 1:
        size = max(1, round(width * scale)), max(1, round(height * scale))
        picture = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
    encoded = cv2.imencode(".jpg", picture, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
    return "data:image/jpeg;base64," + base64.b64encode(encoded.tobytes()).decode()


def painted(indices: np.ndarray) -> str:
    """A layer to lay over a picture: clear where the index is 0, and elsewhere in the colour `index - 1`."""
    height, width = indices.shape
    scale = min(1, LONGEST_SIDE / max(height, width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    small = cv2.resize(indices, size, interpolation=cv2.INTER_NEAREST_EXACT).astype(np.int32)
    palette = np.array([[*bytes.fromhex(color[1:])[::-1], LAYER_OPACITY] for color in COLORS], np.uint8)
    layer = palette[(small - 1) % len(COLORS)] * (small > 0)[..., None]
    encoded = cv2.imencode(".png", layer, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1]
    return "data:image/png;base64," + base64.b64encode(encoded.tobytes()).decode()


def input_picture(sample: Sample, interface: Mapping[str, Any], color: str) -> dict[str, Any] | None:
    """What the model was given. Where only the tensor is known, it is stretched to fill 0-255."""
    if interface["image"] is None:
        return None
    tensor = sample.feeds[interface["image"]["name"]]
    low, high = float(tensor.min()), float(tensor.max())
    pixels = sample.pixels
    if pixels is None:
        planes = channels_last(tensor[:1] if tensor.ndim == 4 else tensor)
        if planes is None:
            return None
        pixels = (planes.astype(np.float32) - low) * (255 / ((high - low) or 1))
    return {
        "picture": data_uri(as_picture(pixels, color)),
        "size": list(pixels.shape[:2]),
        "range": [round(float(np.nan_to_num(bound)), 3) for bound in (low, high)],
    }
