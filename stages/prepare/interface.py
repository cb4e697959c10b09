"""The model's inputs: which is the image, how it is laid out, and a fixed shape and a value for the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.core.errors import UserError, listing, suggest
from stages.lib.graph.walk import name_of, shape_of
from stages.prepare.settings import PrepareSettings

Shape = list[int | None]
_COLOURS = (1, 3)


def describe(value: ir.Value) -> dict[str, Any]:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
        raise UserError(f"{value.name!r} is not a tensor of numbers. Export the model with plain inputs and outputs.")
    return {"name": value.name, "dtype": value.type.dtype.numpy().name, "shape": shape_of(value)}


def resolve_inputs(graph: ir.Graph, settings: PrepareSettings) -> dict[str, Any]:
    """The `inputs`, `batch` and `image` of interface.json."""
    specs = {name_of(value): describe(value) for value in graph.inputs}
    constants = settings.inputs
    for name in constants:
        if name not in specs:
            known = suggest(name, specs) or f" Its inputs are {listing(map(repr, specs))}."
            raise UserError(f"`inputs`: the model has no input {name!r}.{known}")
    fed = [spec for name, spec in specs.items() if name not in constants]
    if not fed:
        raise UserError("`inputs` gives every input a constant value, so none is left for the samples.")

    image = _image(fed, settings)
    first = specs[image["name"]] if image else fed[0]
    batched = image["layout"].startswith("n") if image else len(first["shape"] or []) > 1
    batch = (first["shape"][0] or 1) if batched else 1
    for name, spec in specs.items():
        if name in constants:
            spec.update(_constant(spec, constants[name], batch))
        else:
            spec["shape"] = _closed(spec, batch, settings.size)
    return {"inputs": list(specs.values()), "batch": batch, "image": image}


def image_layouts(shape: Shape | None) -> list[str]:
    """The layouts that fit a shape, taking one or three channels as the sign."""
    if shape is None or len(shape) not in (3, 4):
        return []
    first, last = ("nchw", "nhwc") if len(shape) == 4 else ("chw", "hwc")
    channels = {first: shape[-3], last: shape[-1]}
    known = [layout for layout, count in channels.items() if count in _COLOURS]
    if known or len(shape) == 3:
        return known
    # With its channels known and its sides open, this is an image of some other number of bands.
    if shape[2] is None and (shape[1] is None) != (shape[3] is None):
        return [layout for layout, count in channels.items() if count is not None]
    return [layout for layout, count in channels.items() if count is None]


def _image(fed: Sequence[dict[str, Any]], settings: PrepareSettings) -> dict[str, Any] | None:
    """Also closes the image's own shape, but for its batch."""
    layout, size = settings.layout, settings.size
    if layout:
        candidates = [spec for spec in fed if spec["shape"] is None or len(spec["shape"]) == len(layout)]
        if not candidates:
            raise UserError(f"`preprocess.layout` is {layout}, but no input has {len(layout)} axes.")
    else:
        candidates = [spec for spec in fed if image_layouts(spec["shape"])]
    if len(candidates) != 1:
        return None

    spec = candidates[0]
    if not layout:
        layout, *others = image_layouts(spec["shape"])
        if others:
            raise UserError(
                f"the input {_shown(spec)} could be {layout} or {others[0]}. Say which with `preprocess.layout`."
            )
    axes = dict(zip(layout, spec["shape"] or [None] * len(layout), strict=True))
    if size and any(axes[axis] not in (None, side) for axis, side in zip("hw", size, strict=True)):
        raise UserError(
            f"`preprocess.size` is {size}, but the input is {_shown(spec)}. Remove `size`, or export again."
        )
    if size:
        axes["h"], axes["w"] = size
    if None in (axes["h"], axes["w"]):
        raise UserError(f"the input {_shown(spec)} leaves its size open. Set `preprocess.size: [height, width]`.")
    axes["c"] = axes["c"] or settings.channels
    spec["shape"] = list(axes.values())
    size = [axes["h"], axes["w"]]
    return {"name": spec["name"], "layout": layout, "size": size, "channels": axes["c"], "dtype": spec["dtype"]}


def _closed(spec: Mapping[str, Any], batch: int, size: Sequence[int] | None) -> Shape:
    shape = spec["shape"]
    if shape is None:
        raise UserError(f"the input {spec['name']!r} has no shape. Set `preprocess.layout` and `preprocess.size`.")
    shape = [shape[0] or batch, *shape[1:]] if shape else []
    if size and shape.count(None) == 2:
        sides = iter(size)
        shape = [next(sides) if side is None else side for side in shape]
    if None in shape:
        raise UserError(
            f"the input {_shown(spec)} leaves its shape open. Set `preprocess.size` if it is an image; otherwise give "
            "it a value under `inputs`, or export the model with a fixed shape."
        )
    return shape


def _constant(spec: Mapping[str, Any], value: Any, batch: int) -> dict[str, Any]:
    misfit = UserError(f"`inputs`: {value} does not fit the {spec['dtype']} input {_shown(spec)}.")
    try:
        given = np.array(value, np.float64)
        declared = list(given.shape) if spec["shape"] is None else spec["shape"]
        aligned = [1] * len(declared) + list(given.shape)
        shape = [side or aligned[axis - len(declared)] for axis, side in enumerate(declared)]
        if declared and declared[0] is None and shape[0] == 1:
            shape[0] = batch
        full = given.reshape(shape) if given.size == np.prod(shape) else np.broadcast_to(given, shape)
    except ValueError:
        raise misfit from None
    with np.errstate(all="ignore"):
        cast = full.astype(spec["dtype"])
    if not (np.isfinite(cast).all() if cast.dtype.kind == "f" else np.array_equal(cast, full)):
        raise misfit
    return {"shape": shape, "value": cast.tolist()}


def _shown(spec: Mapping[str, Any]) -> str:
    sides = ", ".join("?" if side is None else str(side) for side in spec["shape"] or [])
    return f"{spec['name']!r} [{sides}]"
