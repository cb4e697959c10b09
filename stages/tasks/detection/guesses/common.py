"""What the guesses of several formats share."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stages.lib.scoring.evidence import Reading, Support

LETTERBOX = {"resize": "letterbox"}
TOP_LEFT = {"resize": "letterbox", "align": "top-left"}
RESIZES = {"resize": "stretch"}, LETTERBOX, TOP_LEFT
CORNERS, CENTRE = ["x0", "y0", "x1", "y1"], ["cx", "cy", "w", "h"]
# COCO's 80 categories have ids up to 90, and some models have a class for each id.
IDS_OF_COUNT: dict[int, Any] = {90: list(range(1, 91)), 91: "direct"}


def reading(task: dict[str, Any], support: Support, why: str, preprocess: dict[str, Any], **notes: str) -> Reading:
    return Reading(task, support, why, preprocess, RESIZES, notes)


def box_frame(boxes: np.ndarray) -> dict[str, Any]:
    return {"box_frame": [1, 1]} if np.quantile(np.abs(boxes), 0.9) <= 1.5 else {}


def box_orders(boxes: np.ndarray) -> Iterator[list[str]]:
    """The orders of four columns that these boxes allow, the most usual first."""
    if (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() > 0.97:
        yield from (CORNERS, ["y0", "x0", "y1", "x1"])
    if (boxes[:, 1::2] >= boxes[:, ::2]).all(axis=1).mean() > 0.97:
        yield ["x0", "x1", "y0", "y1"]
    if (boxes[:, 2:] >= 0).mean() > 0.97:
        hangs_over = (boxes[:, :2] < 0.4 * boxes[:, 2:]).any(axis=1).mean() > 0.1
        yield from (CENTRE, ["x0", "y0", "w", "h"])[:: -1 if hangs_over else 1]
