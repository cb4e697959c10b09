"""From a source model to the prepared one."""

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
from stages.lib.graph.io import LOWEST_IR_VERSION, lowest_ir_version
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.probes import probe_feeds
from stages.lib.graph.proof import prove_same
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.graph.walk import name_of
from stages.prepare.composite import expand_composites
from stages.prepare.folding import fold_constants
from stages.prepare.interface import describe, resolve_inputs
from stages.prepare.naming import chained, inline_functions, name_nodes, surviving
from stages.prepare.opset import raise_opset
from stages.prepare.retired import correct_spatial_flags
from stages.prepare.settings import PrepareSettings
from stages.prepare.shapes import annotate, fix_input_shapes
from stages.prepare.support import check_no_hidden_layers, check_supported
from stages.prepare.upcast import upcast


def prepare(model: ir.Model, settings: PrepareSettings, label: str) -> Prepared:
    """Takes `model` over. Nothing is fused, so the tensors and nodes that a viewer shows are still there."""
    aliases = name_nodes(model)
    source_names = [name_of(node) for node in model.graph.all_nodes()]
    check_supported(model, label)
    model.ir_version = max(model.ir_version, LOWEST_IR_VERSION)
    RemoveInitializersFromInputsPass()(model)
    try:
        TopologicalSortPass()(model)
    except ValueError:
        raise UserError(f"{label} is not a valid ONNX graph: its nodes form a cycle.") from None
    correct_spatial_flags(model)
    source = Session(model, optimize=False)
    source_types = {name_of(value): describe(value)["dtype"] for value in model.graph.inputs}

    aliases |= inline_functions(model)
    model, replaced = raise_opset(model)
    aliases = chained(aliases, replaced)
    if widened := upcast(model):
        warn(f"{label} is in float16. It is widened to float32, inputs and outputs too, and artifacts start from that.")
    interface = resolve_inputs(model.graph, settings)
    fix_input_shapes(model.graph, interface)
    feeds = probe_feeds(interface)
    fold_constants(model, feeds)
    annotate(model, feeds)
    name_nodes(model)
    # One definition may use another composite operator.
    while expanded := expand_composites(model):
        aliases = chained(aliases, expanded)
        fold_constants(model, feeds)
        annotate(model, feeds)
    check_no_hidden_layers(model, label)
    RemoveUnusedOpsetsPass()(model)
    model.ir_version = lowest_ir_version(model)
    # Exporters leave stack traces there, with the paths of the machine that they ran on.
    ClearMetadataAndDocStringPass()(model)
    interface["outputs"] = [describe(value) for value in model.graph.outputs]

    def run_source(values: Arrays) -> Arrays:
        return source.run({name: array.astype(source_types[name]) for name, array in values.items()})

    prove_same(
        run_source,
        Session(model, optimize=False).run,
        interface,
        f"Preparing {label}",
        min_sqnr_db=20.0 if widened else 80.0,
        any_order=any(node.op_type in SELECTING for node in model.graph),
    )
    return Prepared(model, interface, surviving(aliases, source_names, model))
