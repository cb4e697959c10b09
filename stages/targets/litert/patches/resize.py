"""Resize: LiteRT's own operator where that samples at the same points, and otherwise a gather or a matrix product."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.decompose.resize import SAME_WEIGHT, apply_maps, axis_maps
from stages.lib.graph.nodes import attribute, dtype, has_constants, shape, source

_SAMPLINGS: tuple[dict[str, bool], ...] = ({}, {"halfPixelCenters": True}, {"alignCorners": True})


def resize(node: ir.Node, build: Builder) -> ir.Value | None:
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize" or not has_constants(node):
        return None
    x, maps = source(node), axis_maps(node)
    orders = [axes for axes in ((0, 2, 3, 1), (0, 1, 2, 3)) if set(maps) <= set(axes[1:3])]
    if maps and orders and len(shape(x)) == 4 and dtype(x).kind == "f":
        for code, weights_of in (("RESIZE_NEAREST_NEIGHBOR", _nearest), ("RESIZE_BILINEAR", _linear)):
            for options in _SAMPLINGS:
                pairs = ((wanted, weights_of(len(wanted), wanted.shape[1], options)) for wanted in maps.values())
                if all(np.allclose(wanted, given, rtol=0, atol=SAME_WEIGHT) for wanted, given in pairs):
                    node.meta["resize"] = code, orders[0], {"alignCorners": False, **options}
                    return None
    return apply_maps(maps, x, build)


def _scale(result: int, length: int, options: dict[str, bool]) -> np.float32:
    corners = "alignCorners" in options and result > 1
    return np.float32(length - corners) / np.float32(result - corners)


def _nearest(result: int, length: int, options: dict[str, bool]) -> np.ndarray:
    """In float32, as LiteRT's kernel works it out."""
    points = (np.arange(result, dtype=np.float32) + ("halfPixelCenters" in options) / 2) * _scale(
        result, length, options
    )
    picked = np.floor(points + ("alignCorners" in options) / 2).astype(int)
    return np.eye(length)[np.minimum(picked, length - 1)]


def _linear(result: int, length: int, options: dict[str, bool]) -> np.ndarray:
    offset = ("halfPixelCenters" in options) / 2
    points = (np.arange(result) + offset) * _scale(result, length, options) - offset
    return np.maximum(1 - np.abs(np.clip(points, 0, length - 1)[:, None] - np.arange(length)), 0)


PATCHES: dict[str, Patch] = {"Resize": resize}
