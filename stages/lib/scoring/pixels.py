"""From a tensor to the pixels of a picture."""

import numpy as np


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
