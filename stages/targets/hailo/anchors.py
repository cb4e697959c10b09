"""Finds a YOLOv5's anchors by running the decoder that the cut left in the tail."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.graph.session import Chain
from stages.targets.hailo.network import Port


def read_anchors(chain: Chain, feeds: Mapping[str, np.ndarray], ports: list[Port]) -> list[list[float]]:
    """At a score of one half, every decoded box has exactly its anchor's size.

    The rows come anchor by anchor, so the length of each run of equal sizes tells which scale it belongs to.
    """
    halves = {port.tensor: np.full(port.shape, 0.5 if port.op == "Sigmoid" else 0, port.dtype) for port in ports}
    cells = {math.prod(port.chip_shape[:2]) for port in ports}
    for rows in chain.after(feeds, halves).values():
        if rows.ndim != 3 or rows.shape[2] <= 5:
            continue
        sizes = np.round(rows[0, :, 2:4].astype(np.float64), 3).tolist()
        anchors: dict[int, list[float]] = {}
        for size, run in itertools.groupby(sizes):
            anchors.setdefault(len(list(run)), []).extend(size)
        if anchors.keys() == cells and min(min(scale) for scale in anchors.values()) > 0:
            return list(anchors.values())
    raise UserError("`nms`: the graph does not show its anchors. Give them in pixels, as `nms.anchors`.")
