"""A second prepared graph, in which the axes that `open_axes` lists can still take any size."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from stages.lib.convert.proof import Run
from stages.lib.declare.errors import UserError
from stages.lib.graph.builder import Editor
from stages.lib.graph.interface import Interface, probe_feeds
from stages.lib.graph.nodes import name_of, open_dim, shape_of
from stages.lib.graph.runtime import Arrays, RuntimeRefusal, Session

AxisRoles = dict[str, list[str | None]]
"""For each input and each of its axes: `batch`, `height` or `width` if the source leaves it open, and else None."""

OPEN_AXES = ("batch", "height", "width")
# From this size on, a trial at half the size is preferred, since it needs far less memory.
LARGE_SIDE = 512
# A multiple of every usual stride.
STEP = 64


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
