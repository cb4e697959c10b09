"""Resize, whatever its attributes.

Every mode is a linear map along each axis, so ONNX Runtime is asked for that map. Where it is one that Core ML has
an op for, that op is used. Any other becomes a gather or a matrix product, which computes the same.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.nodes import attribute, constant, has_constants, integers, operand, shape, source
from stages.targets.coreml.one_node import run_node
from stages.targets.coreml.sampling import linear_weights, repeat_weights

# ONNX Runtime works out positions in float32.
SAME_WEIGHT = 2e-4


def resize(node: ir.Node, build: Builder) -> ir.Value | None:
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if node.meta.get("native") or crops or not has_constants(node):
        return None
    x, dims = source(node), shape(node.outputs[0])
    maps = _maps(node)
    if maps and len(dims) == 4 and min(maps) >= 2 and (native := _native(maps, x, dims, build)) is not None:
        return native
    for axis, weights in maps.items():
        if (weights.max(axis=1) == 1).all() and np.count_nonzero(weights) == len(weights):
            x = build("Gather", x, weights.argmax(axis=1).astype(np.int64), axis=axis)
        else:
            order = [*range(len(dims))]
            order[axis], order[-1] = order[-1], order[axis]
            x = build.transpose(build("MatMul", build.transpose(x, order), weights.T), order)
    return x


def _maps(node: ir.Node) -> dict[int, np.ndarray]:
    """For each axis that changes, the weight of each input position (column) in each output position (row)."""
    sides = shape(source(node))
    axes = [axis % len(sides) for axis in attribute(node, "axes", range(len(sides)))]
    sizes, scales = integers(node, 3), constant(operand(node, 2))
    settings = {name: attribute(node, name) for name in node.attributes if name != "axes"}
    policy = settings.get("keep_aspect_ratio_policy", "stretch") if sizes else "stretch"
    maps = {}
    request: list[np.ndarray | None]
    for index, axis in enumerate(axes):
        length = sides[axis]
        impulses = np.eye(length, dtype=np.float32).reshape(length, 1, length, 1)
        if not sizes:
            assert scales is not None
            if scales[index] == 1:
                continue
            request = [np.array([1, 1, scales[index], 1], np.float32)]
        elif policy == "stretch":
            if sizes[index] == length:
                continue
            request = [None, np.array([length, 1, sizes[index], 1])]
        else:
            # One axis sets the scale of all, so the probe has that axis too.
            choose = min if policy == "not_larger" else max
            size, ruler = choose(
                zip(sizes, (sides[each] for each in axes), strict=True), key=lambda pair: pair[0] / pair[1]
            )
            impulses = np.repeat(impulses, ruler, axis=3)
            request, settings = [None, np.array([sizes[index], size])], {**settings, "axes": [2, 3]}
        maps[axis] = run_node("Resize", impulses, None, *request, **settings)[:, 0, :, 0].T
    return {axis: _on_grid(weights) for axis, weights in maps.items()}


def _on_grid(weights: np.ndarray) -> np.ndarray:
    """Drops the last bits, in which CPUs may differ."""
    return np.round(weights * 2**20) / np.float32(2**20) + np.float32(0)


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
