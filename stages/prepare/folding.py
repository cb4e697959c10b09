"""Constant folding: a tensor that does not depend on the inputs' values becomes a constant of the same name."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, NameFixPass

from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import constant
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.graph.walk import name_of, reads
from stages.prepare.dependence import Dependence


def fold_constants(model: ir.Model, feeds: Arrays, open_inputs: Collection[str] = ()) -> None:
    """One run gives every constant, however long the chain. An If with a constant condition then needs another run.

    Shapes count as constants, unless they follow from one of `open_inputs`.
    """
    while True:
        LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        editor = Editor(model)
        _fold_once(editor, feeds, open_inputs)
        settled = [node for node in model.graph if node.op_type == "If" and _condition(node) is not None]
        for node in settled:
            _take_branch(editor, node)
        editor.tidy()
        if not settled:
            return
        NameFixPass()(model)


def _fold_once(editor: Editor, feeds: Arrays, open_inputs: Collection[str]) -> None:
    model, graph = editor.model, editor.graph
    known = Dependence.of(graph, open_inputs).constant
    # The node behind a constant output stays, since an output needs a node to compute it.
    kept = [node for node in graph if node.outputs[0] not in known or any(v.is_graph_output() for v in node.outputs)]
    staying = set(kept)
    results = dict.fromkeys(v for node in kept for v in reads(node) if v.producer() and v.producer() not in staying)
    if not results:
        return
    arrays = Session(model, optimize=False, fetch=[name_of(value) for value in results]).run(feeds)
    for value in results:
        editor.replace_with_constant(value, arrays[name_of(value)])


def _condition(node: ir.Node) -> bool | None:
    condition = constant(node.inputs[0])
    return None if condition is None else bool(condition.item())


def _take_branch(editor: Editor, node: ir.Node) -> None:
    graph = editor.graph
    branch = node.attributes["then_branch" if _condition(node) else "else_branch"].as_graph()
    inner, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(inner)
    for weight in weights:
        while weight.name in graph.initializers:
            weight.name = f"{weight.name}_"
        graph.register_initializer(weight)

    graph.insert_before(node, inner)
    for index, (output, result) in enumerate(zip(node.outputs, results, strict=True)):
        editor.replace_with_identity(node, output, result, f"{node.name}_{index}")
    graph.remove(node, safe=True)
