"""Finishes and checks an ONNX artifact that keeps some axes open."""

from typing import Any

import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph.interface import Interface
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.probes import probe_feeds
from stages.lib.graph.runtime import Runner, RuntimeRefusal, Session
from stages.lib.graph.walk import name_of, shape_of


def restore_axis_names(model: ir.Model | None, interface: Interface) -> None:
    """While a graph is being built, an open dimension's name holds its typical size. A saved file gets the source's."""
    if model is None or not (opened := interface["open"]):
        return
    graph, declared = model.graph, opened["axis_names"]
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if (sizes := shape_of(value)) is not None and None in sizes:
            names = declared.get(name_of(value), [])
            names = names if len(names) == len(sizes) else [None] * len(sizes)
            value.shape = ir.Shape(name if size is None else size for size, name in zip(sizes, names, strict=True))


def check_other_size(run_artifact: Runner, prepared: Prepared, label: str) -> None:
    """Runs the artifact at a size that it was not built at. Its outputs must have the float model's shapes there."""
    if not (opened := prepared.interface["open"]):
        return
    feeds = probe_feeds(prepared.interface, shapes=opened["other_shapes"])
    problem = f"{label} does not keep `open_axes` open: with the input shapes {opened['other_shapes']}"
    remedy = "List fewer axes in `open_axes`."
    try:
        outputs = run_artifact(feeds)
    except RuntimeRefusal as error:
        raise UserError(f"{problem}, it fails. {remedy} The error was: {error}") from None
    expected = Session(prepared.model, optimize=False).run(feeds)
    for spec in prepared.interface["outputs"]:
        name = spec["name"]
        depends_on_the_data = None in (spec["shape"] or [None])
        if not depends_on_the_data and outputs[name].shape != expected[name].shape:
            shapes = f"{list(outputs[name].shape)}, and the float model gives {list(expected[name].shape)}"
            raise UserError(f"{problem}, its output {name!r} has the shape {shapes}. {remedy}")


def open_axes_record(interface: Interface) -> dict[str, Any]:
    """For provenance.json."""
    return {"open_axes": opened["axes"]} if (opened := interface["open"]) else {}
