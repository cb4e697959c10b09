"""Turns a source model into the prepared graph that every target starts from."""

from collections.abc import Collection
from typing import cast

import onnx_ir as ir
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    RemoveInitializersFromInputsPass,
    RemoveUnusedOpsetsPass,
    TopologicalSortPass,
)

from stages.lib.core.console import warn
from stages.lib.core.errors import UserError
from stages.lib.graph.boundary import SELECTING
from stages.lib.graph.interface import Interface, OutputSpec
from stages.lib.graph.io import LOWEST_IR_VERSION, lowest_ir_version
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.probes import probe_feeds
from stages.lib.graph.proof import prove_same
from stages.lib.graph.runtime import Runner, Session
from stages.lib.graph.walk import name_of
from stages.prepare.composite import expand_composites
from stages.prepare.folding import annotate, fix_input_shapes, fold_constants
from stages.prepare.interface import describe, resolve_inputs
from stages.prepare.naming import Aliases, chained, inline_functions, name_nodes, surviving
from stages.prepare.open_axes import (
    OPEN_AXES,
    check_open_in_source,
    declared_axis_names,
    mark_open_dims,
    other_input_shapes,
    roles_of_open_axes,
)
from stages.prepare.opset import correct_spatial_flags, raise_opset, upcast
from stages.prepare.settings import PrepareSettings
from stages.prepare.support import check_no_hidden_layers, check_supported


def prepare(model: ir.Model, settings: PrepareSettings, label: str, *, keep_open: bool = False) -> Prepared:
    """Changes `model` in place. Nothing is fused, so the tensors and nodes that a viewer shows are still there.

    Every shape is fixed, unless `keep_open` asks for the graph that keeps `settings.open_axes` open.
    """
    aliases = name_nodes(model)
    source_names = [name_of(node) for node in model.graph.all_nodes()]
    check_supported(model, label)
    _make_loadable(model, label)
    run_source = _runner_of_source(model)

    aliases |= inline_functions(model)
    model, replaced = raise_opset(model)
    aliases = chained(aliases, replaced)
    if (widened := upcast(model)) and not keep_open:
        warn(f"{label} is in float16. It is widened to float32, inputs and outputs too, and artifacts start from that.")
    interface = resolve_inputs(model.graph, settings)
    roles = roles_of_open_axes(model.graph, interface)
    check_open_in_source(settings.open_axes, roles, label)
    interface["open_in_source"] = [axis for axis in OPEN_AXES if any(axis in each for each in roles.values())]
    if keep_open:
        interface["open"] = {
            "axes": settings.open_axes,
            "axis_names": declared_axis_names(model.graph, roles),
            "other_shapes": other_input_shapes(run_source, interface, roles, settings.open_axes, label),
        }

    open_inputs = [name for name in roles if keep_open and set(roles[name]) & set(settings.open_axes)]
    aliases = chained(aliases, _simplify(model, interface, open_inputs))
    check_no_hidden_layers(model, label)
    RemoveUnusedOpsetsPass()(model)
    model.ir_version = lowest_ir_version(model)
    # Exporters leave stack traces there, with the paths of the machine that they ran on.
    ClearMetadataAndDocStringPass()(model)
    interface["outputs"] = [cast(OutputSpec, describe(value)) for value in model.graph.outputs]
    if opened := interface["open"]:
        mark_open_dims(model, probe_feeds(interface, shapes=opened["other_shapes"]))

    prove_same(
        run_source,
        Session(model, optimize=False).run,
        interface,
        f"Preparing {label}",
        min_sqnr_db=20.0 if widened else 80.0,
        any_order=any(node.op_type in SELECTING for node in model.graph),
    )
    return Prepared(model, interface, surviving(aliases, source_names, model))


def _make_loadable(model: ir.Model, label: str) -> None:
    """Corrects what exporters get wrong and ONNX Runtime refuses. No result changes."""
    model.ir_version = max(model.ir_version, LOWEST_IR_VERSION)
    RemoveInitializersFromInputsPass()(model)
    try:
        TopologicalSortPass()(model)
    except ValueError:
        raise UserError(f"{label} is not a valid ONNX graph: its nodes form a cycle.") from None
    correct_spatial_flags(model)


def _runner_of_source(model: ir.Model) -> Runner:
    """Runs the model as it is now, whatever is done to it later."""
    session = Session(model, optimize=False)
    types = {name_of(value): describe(value)["dtype"] for value in model.graph.inputs}
    return lambda feeds: session.run({name: array.astype(types[name]) for name, array in feeds.items()})


def _simplify(model: ir.Model, interface: Interface, open_inputs: Collection[str]) -> Aliases:
    """Folds constants, writes composite operators out, and gives each tensor the shape that it has for the samples."""
    fix_input_shapes(model.graph, interface)
    feeds = probe_feeds(interface)
    aliases: Aliases = {}
    # One operator's definition may use another composite operator.
    while True:
        fold_constants(model, feeds, open_inputs)
        annotate(model, feeds)
        name_nodes(model)
        if not (expanded := expand_composites(model)):
            return aliases
        aliases = chained(aliases, expanded)
