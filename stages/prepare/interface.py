"""The model's inputs: which are images and how those are laid out, a fixed shape for each, and the axes left open.

With `open_axes` there is a second prepared graph, in which the listed axes can still take any size.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from stages.lib.convert.proof import Run
from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.graph.builder import Editor
from stages.lib.graph.interface import ImageSpec, InputSpec, Interface, constant_feeds, probe_feeds
from stages.lib.graph.nodes import name_of, open_dim, shape_of
from stages.lib.graph.runtime import Arrays, RuntimeRefusal, Session
from stages.prepare.settings import PrepareSettings

Shape = list[int | None]
USUAL_CHANNELS = (1, 3)
AxisRoles = dict[str, list[str | None]]
"""For each input and each of its axes: `batch`, `height` or `width` if the source leaves it open, and else None."""

OPEN_AXES = ("batch", "height", "width")
# From this size on, a trial at half the size is preferred, since it needs far less memory.
LARGE_SIDE = 512
# A multiple of every usual stride.
STEP = 64


def describe(value: ir.Value) -> dict[str, Any]:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
        raise UserError(f"{value.name!r} is not a tensor of numbers. Export the model with plain inputs and outputs.")
    return {"name": value.name, "dtype": value.type.dtype.numpy().name, "shape": shape_of(value)}


def resolve_inputs(graph: ir.Graph, settings: PrepareSettings) -> Interface:
    """The interface with its inputs filled in. The outputs and the open axes are not known yet."""
    specs = {name_of(value): describe(value) for value in graph.inputs}
    constants = settings.inputs
    for key, names in (("inputs", constants), ("images", settings.image_inputs)):
        for name in names:
            if name not in specs:
                known = suggest(name, specs) or f" Its inputs are {listing(map(repr, specs))}."
                raise UserError(f"`{key}`: the model has no input {name!r}.{known}")
    fed = [spec for name, spec in specs.items() if name not in constants]
    if not fed:
        raise UserError("`inputs` gives every input a constant value, so none is left for the samples.")

    chosen = [specs[name] for name in settings.image_inputs] or _only_image(fed, settings)
    images = [_image(spec, settings, is_first=spec is chosen[0]) for spec in chosen]
    first = chosen[0] if images else fed[0]
    batched = images[0]["layout"].startswith("n") if images else len(first["shape"] or []) > 1
    batch = (first["shape"][0] or 1) if batched else 1
    for name, spec in specs.items():
        if name in constants:
            spec.update(_given(spec, constants[name], batch, graph))
        else:
            spec["shape"] = _fixed_shape(spec, batch, settings.size)
    inputs, image = cast(list[InputSpec], list(specs.values())), images[0] if images else None
    return Interface(
        inputs=inputs, batch=batch, image=image, images=images, outputs=[], picked=[], open_in_source=[], open=None
    )


def image_layouts(shape: Shape | None, channel_counts: Collection[int] = USUAL_CHANNELS) -> list[str]:
    """The layouts that fit a shape. An axis whose size is one of `channel_counts` is taken for the channels."""
    if shape is None or len(shape) not in (3, 4):
        return []
    first, last = ("nchw", "nhwc") if len(shape) == 4 else ("chw", "hwc")
    channels = {first: shape[-3], last: shape[-1]}
    known = [layout for layout, count in channels.items() if count in channel_counts]
    if known or len(shape) == 3:
        return known
    # A fixed channel axis beside an open height and width is an image, whatever its number of channels.
    if shape[2] is None and (shape[1] is None) != (shape[3] is None):
        return [layout for layout, count in channels.items() if count is not None]
    return [layout for layout, count in channels.items() if count is None]


def _layouts(spec: Mapping[str, Any], settings: PrepareSettings) -> list[str]:
    if settings.layout:
        return [settings.layout] if spec["shape"] is None or len(spec["shape"]) == len(settings.layout) else []
    with_alpha = image_layouts(spec["shape"], [4]) if settings.channels == 4 else []
    return with_alpha or image_layouts(spec["shape"])


def _only_image(fed: Sequence[dict[str, Any]], settings: PrepareSettings) -> list[dict[str, Any]]:
    """The one input that looks like an image. None is chosen if several do."""
    candidates = [spec for spec in fed if _layouts(spec, settings)]
    if settings.layout and not candidates:
        raise UserError(f"`preprocess.layout` is {settings.layout}, but no input has {len(settings.layout)} axes.")
    return candidates if len(candidates) == 1 else []


def _image(spec: dict[str, Any], settings: PrepareSettings, is_first: bool) -> ImageSpec:
    """Also fixes the height, width and channels in `spec`. A later image input may have a fixed size of its own."""
    layouts, size = _layouts(spec, settings), settings.size
    if not layouts:
        raise UserError(
            f"`images`: the input {_shown(spec)} does not look like an image. If it has four channels, set "
            "`preprocess.color: rgba`. Otherwise set `preprocess.layout`, or use .npz samples."
        )
    if len(layouts) > 1:
        raise UserError(
            f"the input {_shown(spec)} could be {' or '.join(layouts)}. Say which with `preprocess.layout`."
        )
    layout = layouts[0]
    axes = dict(zip(layout, spec["shape"] or [None] * len(layout), strict=True))
    if not is_first and axes["h"] and axes["w"]:
        size = None
    if size:
        # A side that the graph fixes stays for now. `resizing` changes it once the graph is simple.
        axes["h"], axes["w"] = axes["h"] or size[0], axes["w"] or size[1]
    if None in (axes["h"], axes["w"]):
        raise UserError(f"the input {_shown(spec)} leaves its size open. Set `preprocess.size: [height, width]`.")
    axes["c"] = axes["c"] or settings.channels
    spec["shape"] = list(axes.values())
    size = [axes["h"], axes["w"]]
    return {"name": spec["name"], "layout": layout, "size": size, "channels": axes["c"], "dtype": spec["dtype"]}


def _fixed_shape(spec: Mapping[str, Any], batch: int, size: Sequence[int] | None) -> Shape:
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


def _given(spec: Mapping[str, Any], setting: Any, batch: int, graph: ir.Graph) -> dict[str, Any]:
    """The entries for an input that `inputs` sets."""
    if not isinstance(setting, dict) or "fixed" in setting:
        return _constant(spec, setting["fixed"] if isinstance(setting, dict) else setting, batch)
    if "from" in setting:
        if setting["from"] not in (outputs := [*map(name_of, graph.outputs)]):
            known = suggest(setting["from"], outputs) or f" Its outputs are {listing(map(repr, outputs))}."
            raise UserError(f"`inputs.{spec['name']}.from`: the model has no output {setting['from']!r}.{known}")
        return {"shape": _constant(spec, 0, batch)["shape"], "value": 0, **setting}
    low, high = (_constant(spec, end, batch) for end in setting["range"])
    if low["shape"] != high["shape"] or np.any(np.greater(low["value"], high["value"])) or low == high:
        raise UserError(f"`inputs.{spec['name']}.range` needs a lowest value and then a higher one of the same shape.")
    ends = [
        end["value"] if np.size(given) > 1 else np.ravel(end["value"])[0].item()
        for end, given in zip((low, high), setting["range"], strict=True)
    ]
    return {
        "shape": low["shape"],
        "value": (np.add(*ends, dtype=float) / 2).astype(spec["dtype"]).tolist(),
        "range": ends,
    }


def fit_states(graph: ir.Graph, interface: Interface, run_source: Run) -> None:
    """A state whose shape is open takes the one that its output has after a first frame."""
    states = [(spec, value) for spec, value in zip(interface["inputs"], graph.inputs, strict=True) if "from" in spec]
    outputs = run_source(probe_feeds(interface)) if states else {}
    for spec, value in states:
        given, declared = outputs[spec["from"]], shape_of(value)
        declared = [None] * given.ndim if declared is None else declared
        fits = len(declared) == given.ndim and all(a in (None, b) for a, b in zip(declared, given.shape, strict=True))
        if not fits or given.dtype != spec["dtype"]:
            raise UserError(
                f"`inputs.{spec['name']}.from`: the output {spec['from']!r} is {given.dtype} {list(given.shape)}, "
                f"which does not fit the {spec['dtype']} input {_shown(describe(value))}."
            )
        spec["shape"] = list(given.shape)


def build_in(graph: ir.Graph, interface: Interface, names: Collection[str]) -> Arrays:
    """Makes constants of these inputs, and gives their values."""
    values = {name: array for name, array in constant_feeds(interface).items() if name in names}
    for value in [value for value in graph.inputs if value.name in values]:
        graph.inputs.remove(value)
        value.const_value = ir.tensor(values[name_of(value)], name=value.name)
        value.shape = ir.Shape(values[name_of(value)].shape)
        graph.register_initializer(value)
    interface["inputs"] = [spec for spec in interface["inputs"] if spec["name"] not in values]
    return values


def _constant(spec: Mapping[str, Any], value: Any, batch: int) -> dict[str, Any]:
    """The shape and the value of an input that `inputs` sets. The value is broadcast to fill it."""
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
        converted = full.astype(spec["dtype"])
    if not (np.isfinite(converted).all() if converted.dtype.kind == "f" else np.array_equal(converted, full)):
        raise misfit
    return {"shape": shape, "value": converted.tolist()}


def _shown(spec: Mapping[str, Any]) -> str:
    sides = ", ".join("?" if side is None else str(side) for side in spec["shape"] or [])
    return f"{spec['name']!r} [{sides}]"


def roles_of_open_axes(graph: ir.Graph, interface: Interface) -> AxisRoles:
    """`graph` still has the source's own input shapes."""
    layouts = {image["name"]: image["layout"] for image in interface["images"]}
    roles: AxisRoles = {}
    for value, spec in zip(graph.inputs, interface["inputs"], strict=True):
        declared = shape_of(value) or [None] * len(spec["shape"])
        layout = layouts.get(spec["name"])
        if layout is None:
            sides = iter("hw" if declared[1:].count(None) == 2 and "value" not in spec else "")
            layout = "n" + "".join("c" if size else next(sides, "c") for size in declared[1:])
        names = ({"n": "batch", "h": "height", "w": "width"}.get(letter) for letter in layout)
        roles[spec["name"]] = [None if size else name for size, name in zip(declared, names, strict=False)]
    return roles


def check_open_in_source(wanted: Sequence[str], roles: AxisRoles, label: str) -> None:
    for axis in wanted:
        if not any(axis in each for each in roles.values()):
            raise UserError(
                f"`open_axes`: the {axis} is already fixed in {label}. Export the model with a dynamic {axis}, "
                f"or remove `{axis}` from `open_axes`."
            )


def other_input_shapes(
    run_source: Run, interface: Interface, roles: AxisRoles, wanted: Sequence[str], label: str
) -> dict[str, list[int]]:
    """Shapes that differ from the prepared ones in every open axis, and at which the source is known to run."""
    for shapes in _candidate_shapes(interface, roles, wanted):
        try:
            run_source(probe_feeds(interface, shapes=shapes))
        except RuntimeRefusal as error:
            refusal = error
        else:
            return shapes
    raise UserError(
        f"`open_axes`: {label} declares these axes as dynamic, but ran at no other size that was tried. Export it "
        f"again, or list fewer axes. The last trial gave: {refusal}"
    )


def _candidate_shapes(interface: Interface, roles: AxisRoles, wanted: Sequence[str]) -> Iterator[dict[str, list[int]]]:
    fixed = {spec["name"]: list(zip(spec["shape"], roles[spec["name"]], strict=True)) for spec in interface["inputs"]}
    sides = [size for axes in fixed.values() for size, role in axes if role in wanted and role != "batch"]
    halved = [(0.5, 0)] if sides and min(sides) >= LARGE_SIDE else []
    for factor, step in [*halved, (2, 0), (1, STEP)]:
        yield {
            name: [
                size if role not in wanted else size + 1 if role == "batch" else int(size * factor) + step
                for size, role in axes
            ]
            for name, axes in fixed.items()
        }


def mark_open_dims(model: ir.Model, other_feeds: Arrays) -> None:
    """Opens every dimension of every tensor that takes another size with these inputs."""
    results = (value for node in model.graph for value in node.outputs if value.name)
    tensors = [value for value in (*model.graph.inputs, *results) if isinstance(value.type, ir.TensorType)]
    other_shapes = _shapes_in_a_run(model, [name_of(value) for value in tensors], other_feeds)
    for value, other in zip(tensors, other_shapes, strict=True):
        sizes = shape_of(value)
        if sizes is None or len(sizes) != len(other):
            value.shape = None
        else:
            value.shape = ir.Shape(
                size if size in (None, there) else open_dim(size, value, axis)
                for axis, (size, there) in enumerate(zip(sizes, other, strict=True))
            )


def _shapes_in_a_run(model: ir.Model, names: Sequence[str], feeds: Arrays) -> list[list[int]]:
    """Fetches the shapes only, since the tensors themselves may not all fit in memory."""
    editor = Editor(model.clone())
    for value in (*editor.graph.inputs, *(value for node in editor.graph for value in node.outputs)):
        value.shape = None
    values = ir.convenience.create_value_mapping(editor.graph, include_subgraphs=False)
    shapes = [name_of(editor.before(None)("Shape", values[name])) for name in names]
    results = Session(editor.model, optimize=False, fetch=shapes).run(feeds)
    return [results[name].tolist() for name in shapes]


def declared_axis_names(graph: ir.Graph, roles: AxisRoles) -> dict[str, list[str | None]]:
    """What the source calls the axes of its inputs and outputs. An open input axis with no name gets its role's."""
    names: dict[str, list[str | None]] = {}
    for value in (*graph.outputs, *graph.inputs):
        own = [None if isinstance(dim, int) else dim.value for dim in value.shape or ()]
        role = roles.get(name_of(value), [None] * len(own))
        names[name_of(value)] = [name or fallback for name, fallback in zip(own or role, role, strict=True)]
    return names
