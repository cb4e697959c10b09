"""Replaces whatever does not depend on the inputs' values with its result, under the same name."""

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass, RemoveUnusedNodesPass

from stages.lib.graph.runtime import Arrays, Session
from stages.lib.graph.walk import name_of, reads
from stages.prepare.dependence import Dependence


def fold_constants(model: ir.Model, feeds: Arrays) -> None:
    """One run yields every constant, shapes included, however deep the chain. Each If that it settles takes another."""
    while True:
        LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        _fold_once(model, feeds)
        settled = [node for node in model.graph if node.op_type == "If" and _condition(node) is not None]
        for node in settled:
            _take_branch(model.graph, node)
        RemoveUnusedNodesPass()(model)
        if not settled:
            return
        NameFixPass()(model)


def _fold_once(model: ir.Model, feeds: Arrays) -> None:
    graph = model.graph
    constant = Dependence.of(graph).constant
    # The node behind a constant output stays, since an output needs a node to compute it.
    kept = [node for node in graph if node.outputs[0] not in constant or any(v.is_graph_output() for v in node.outputs)]
    staying = set(kept)
    results = dict.fromkeys(v for node in kept for v in reads(node) if v.producer() and v.producer() not in staying)
    if not results:
        return
    arrays = Session(model, optimize=False, fetch=[name_of(value) for value in results]).run(feeds)
    for value in results:
        tensor = ir.tensor(arrays[name_of(value)], name=value.name)
        folded = ir.val(value.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        value.replace_all_uses_with(folded)
        graph.register_initializer(folded)


def _condition(node: ir.Node) -> bool | None:
    condition = node.inputs[0]
    return None if condition is None or condition.const_value is None else bool(condition.const_value.numpy().item())


def _take_branch(graph: ir.Graph, node: ir.Node) -> None:
    branch = node.attributes["then_branch" if _condition(node) else "else_branch"].as_graph()
    inner, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(inner)
    for weight in weights:
        while weight.name in graph.initializers:
            weight.name = f"{weight.name}_"
        graph.register_initializer(weight)

    renamed = [ir.node("Identity", [result], name=f"{node.name}_{index}") for index, result in enumerate(results)]
    graph.insert_before(node, [*inner, *renamed])
    for output, identity in zip(node.outputs, renamed, strict=True):
        identity.outputs[0].name, identity.outputs[0].type = output.name, output.type
        output.replace_all_uses_with(identity.outputs[0], replace_graph_outputs=True)
    graph.remove(node, safe=True)
