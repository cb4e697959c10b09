"""From a tensor to the pixels of a picture, and from those to a small data URI for the report."""

import base64
from typing import Any

import cv2
import numpy as np

from stages.lib.declare.task import CLASS_COLORS

LONGEST_SIDE = 320
JPEG_QUALITY = 80
LAYER_OPACITY = 150


def channels_last(value: np.ndarray) -> np.ndarray | None:
    """(H, W, C), whichever end the channels were at; None if this cannot be a picture."""
    while value.ndim > 3 and value.shape[0] == 1:
        value = value[0]
    if value.ndim == 2:
        return value[..., None]
    if value.ndim != 3 or value.size == 0:
        return None
    return value if value.shape[2] <= 4 and value.shape[2] < value.shape[0] else value.transpose(1, 2, 0)


def as_picture(pixels: np.ndarray, color: str) -> np.ndarray:
    """(H, W, C) in 0-255 to the 8-bit BGR or gray that OpenCV encodes."""
    pixels = np.nan_to_num(pixels).clip(0, 255).round().astype(np.uint8)
    if pixels.shape[2] not in (3, 4):
        return np.ascontiguousarray(pixels[..., 0])
    return np.ascontiguousarray(pixels[..., :3] if color.startswith("bgr") else pixels[..., 2::-1])


def data_uri(picture: np.ndarray, format: str, *options: int) -> str:
    """`options` are those of `cv2.imencode`."""
    encoded = cv2.imencode(f".{format}", picture, options)[1]
    return f"data:image/{format};base64,{base64.b64encode(encoded.tobytes()).decode()}"


def from_data_uri(uri: str) -> np.ndarray:
    content = np.frombuffer(base64.b64decode(uri.partition(",")[2]), np.uint8)
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_UNCHANGED))


def thumbnail(picture: np.ndarray) -> str:
    return data_uri(_shrunk(picture, cv2.INTER_AREA), "jpeg", cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY)


def painted(indices: np.ndarray) -> str:
    """A layer to lay over a picture: clear where the index is 0, and elsewhere in the colour `index - 1`."""
    small = _shrunk(indices, cv2.INTER_NEAREST_EXACT).astype(np.int32)
    palette = np.array([[*bytes.fromhex(color[1:])[::-1], LAYER_OPACITY] for color in CLASS_COLORS], np.uint8)
    layer = palette[(small - 1) % len(CLASS_COLORS)] * (small > 0)[..., None]
    return data_uri(layer, "png", cv2.IMWRITE_PNG_COMPRESSION, 6)


def _shrunk(picture: np.ndarray, interpolation: int) -> np.ndarray:
    scale = min(1, LONGEST_SIDE / max(picture.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in picture.shape[:2])
    return cv2.resize(picture, (width, height), interpolation=interpolation)


def input_picture(tensor: np.ndarray, pixels: np.ndarray | None, color: str) -> dict[str, Any]:
    """The tensor is stretched to fill 0-255, unless it was made from 8-bit pixels. Empty if it cannot be a picture."""
    low, high = float(tensor.min()), float(tensor.max())
    if pixels is None or pixels.dtype != np.uint8:
        planes = channels_last(tensor[:1] if tensor.ndim == 4 else tensor)
        if planes is None:
            return {}
        pixels = (planes.astype(np.float32) - low) * (255 / ((high - low) or 1))
    return {
        "picture": thumbnail(as_picture(pixels, color)),
        "size": list(pixels.shape[:2]),
        "range": [round(float(np.nan_to_num(bound)), 3) for bound in (low, high)],
    }
