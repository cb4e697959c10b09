"""Resize: Core ML's own op where that samples at the same points, and otherwise a gather or a matrix product."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.decompose.resize import SAME_WEIGHT, apply_maps, axis_maps
from stages.lib.graph.nodes import attribute, has_constants, shape, source
from stages.targets.coreml.sampling import linear_weights, repeat_weights


def resize(node: ir.Node, build: Builder) -> ir.Value | None:
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if node.meta.get("native") or crops or not has_constants(node):
        return None
    x, dims = source(node), shape(node.outputs[0])
    maps = axis_maps(node)
    if maps and len(dims) == 4 and min(maps) >= 2 and (native := _native(maps, x, dims, build)) is not None:
        return native
    return apply_maps(maps, x, build)


def _native(maps: dict[int, np.ndarray], x: ir.Value, dims: list[int], build: Builder) -> ir.Value | None:
    lengths = {axis: (shape(x)[axis], dims[axis]) for axis in maps}
    forms = [
        ("linear", name, {axis: linear_weights(*pair, name == "align_corners") for axis, pair in lengths.items()})
        for name in ("half_pixel", "align_corners")
    ]
    if all(result % length == 0 for length, result in lengths.values()):
        forms.insert(0, ("nearest", "asymmetric", {axis: repeat_weights(*pair) for axis, pair in lengths.items()}))
    for mode, coordinates, expected in forms:
        if all(np.allclose(maps[axis], expected[axis], rtol=0, atol=SAME_WEIGHT) for axis in maps):
            settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
            result = build("Resize", x, None, None, dims, **settings)
            build.added[-1].meta["native"] = True
            return result
    return None


PATCHES: dict[str, Patch] = {"Resize": resize}
