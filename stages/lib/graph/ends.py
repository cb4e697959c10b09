"""Turns the names in a `cut` into the tensors at which the body starts and ends."""

from collections.abc import Sequence

import onnx_ir as ir

from stages.lib.core.errors import UserError, suggest
from stages.lib.graph.boundary import network_input, network_nodes
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.walk import activations, ancestors, name_of, subgraphs

Ends = Sequence[str] | str | None


def body_outputs(prepared: Prepared, ends: Ends) -> list[ir.Value]:
    graph = prepared.model.graph
    if ends is None:
        return list(graph.outputs)
    if ends != "auto":
        return _named(prepared, ends, "outputs")
    network = network_nodes(graph)
    if len(network) == len(graph):
        return list(graph.outputs)
    wanted = {*graph.outputs, *(value for node in graph if node not in network for value in activations(node))}
    return [value for node in graph if node in network for value in node.outputs if value in wanted]


def body_inputs(prepared: Prepared, ends: Ends, outputs: Sequence[ir.Value]) -> list[ir.Value]:
    """With a list of names, the body's inputs are those, and any input with a constant value that it reads."""
    graph = prepared.model.graph
    named: list[ir.Value]
    if ends is None:
        named, others = [], list(graph.inputs)
    elif ends == "auto":
        before_the_end = ancestors(outputs) - {value.producer() for value in outputs}
        starts = ((source, network_input(source)) for source in graph.inputs)
        named, others = [], [start if start.producer() in before_the_end else source for source, start in starts]
    else:
        constants = {spec["name"] for spec in prepared.interface["inputs"] if "value" in spec}
        named, others = _named(prepared, ends, "inputs"), [v for v in graph.inputs if v.name in constants]

    read = {value for node in ancestors(outputs, {*named, *others}) for value in activations(node)}
    for value in named:
        if value not in read:
            raise UserError(f"`cut.inputs`: the body's outputs do not need {value.name!r}. Remove it, or end later.")
    return list(dict.fromkeys([*named, *(value for value in others if value in read)]))


def _named(prepared: Prepared, names: Sequence[str], side: str) -> list[ir.Value]:
    graph = prepared.model.graph
    tensors = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    nodes = {name_of(node): node for node in graph}
    values: list[ir.Value] = []
    for name in names:
        meant = [nodes[node] for node in prepared.aliases.get(name, [name]) if node in nodes]
        if name in tensors and not tensors[name].is_initializer():
            values.append(tensors[name])
        elif meant:
            values += _edge_of(meant, side)
        else:
            raise UserError(f"`cut.{side}`: {_why_not(prepared, name, tensors)}")
    for value in values:
        if not isinstance(value.type, ir.TensorType):
            raise UserError(f"`cut.{side}`: {value.name!r} is not a plain tensor. Cut before or after it.")
        if side == "outputs" and value.is_graph_input():
            raise UserError(f"`cut.outputs`: {value.name!r} is an input of the model, so the body would be empty.")
    return list(dict.fromkeys(values))


def _edge_of(nodes: Sequence[ir.Node], side: str) -> list[ir.Value]:
    """The tensors that these nodes read from the rest of the graph (`inputs`), or give to it (`outputs`)."""
    if side == "inputs":
        return [value for node in nodes for value in activations(node) if value.producer() not in nodes]
    results = (value for node in nodes for value in node.outputs)
    return [v for v in results if v.is_graph_output() or any(user not in nodes for user in v.consumers())]


def _why_not(prepared: Prepared, name: str, tensors: dict[str, ir.Value]) -> str:
    graph = prepared.model.graph
    if name in tensors or prepared.aliases.get(name) == []:
        return f"{name!r} is a constant, or is not used: it does not depend on the model's inputs. Cut elsewhere."
    for outer in graph:
        for inner in (node for subgraph in subgraphs(outer) for node in subgraph.all_nodes()):
            if name in (inner.name, *(value.name for value in inner.outputs)):
                return f"{name!r} lies inside the {outer.op_type} node {outer.name!r}. Cut before or after that node."
    known = [*(key for key, value in tensors.items() if not value.is_initializer()), *prepared.node_names()]
    return f"the model has no tensor or node named {name!r}." + (
        suggest(name, known) or " `edgekiln inspect` proposes a cut, and `auto` takes it."
    )
