"""Splits a graph into head, body and tail, at the tensors that a `cut` names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.target import Cut
from stages.lib.graph import io
from stages.lib.graph.boundary import network_input, network_nodes
from stages.lib.graph.builder import extract
from stages.lib.graph.nodes import activations, ancestors, name_of, subgraphs
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import Session
from stages.lib.graph.session import Chain
from stages.lib.step.console import say

Ends = Sequence[str] | str | None


@dataclass
class Parts:
    """A cut always has a head and a tail, even if they only pass tensors through, so callers treat all cuts alike."""

    body: ir.Model
    head: ir.Model | None = None
    tail: ir.Model | None = None

    @property
    def inputs(self) -> list[str]:
        return [name_of(value) for value in self.body.graph.inputs]

    @property
    def outputs(self) -> list[str]:
        return [name_of(value) for value in self.body.graph.outputs]

    def describe(self) -> dict[str, Any]:
        return {
            "inputs": self.inputs,
            "outputs": self.outputs,
            "head_nodes": len(self.head.graph) if self.head else 0,
            "tail_nodes": len(self.tail.graph) if self.tail else 0,
        }

    def save_ends(self, folder: Path) -> None:
        for name, model in (("head", self.head), ("tail", self.tail)):
            if model is not None:
                io.save(model, folder / f"{name}.onnx")

    def chain(self, optimize: bool = True) -> Chain:
        return Chain(*(Session(model, optimize=optimize) if model else None for model in (self.head, self.tail)))


def parts_of(prepared: Prepared, cut: Cut | None) -> Parts:
    """The parts are copies, so a caller may rewrite them."""
    if not cut:
        return Parts(prepared.model.clone())
    parts = split(prepared, cut)
    if "auto" in (cut.inputs, cut.outputs):
        _announce(parts, cut)
    return parts


def split(prepared: Prepared, cut: Cut) -> Parts:
    model, graph = prepared.model, prepared.model.graph
    outputs = body_outputs(prepared, cut.outputs)
    inputs = body_inputs(prepared, cut.inputs, outputs)

    head = ancestors(inputs)
    outside = {*graph.inputs, *(value for node in head for value in node.outputs)}
    body = ancestors(outputs, outside | set(inputs))
    if not body:
        raise UserError("`cut`: no node lies between `inputs` and `outputs`.")
    _refuse_gaps(graph, body, outputs, outside - set(inputs), "the body also needs", "inputs")

    inside = {value for node in body for value in node.outputs}
    tail = ancestors(graph.outputs, inside | set(outputs))
    _refuse_gaps(graph, tail, graph.outputs, inside - set(outputs), "the tail also needs", "outputs")

    sources_of_head = [value for value in graph.inputs if value in _needed(head, inputs)]
    sources_of_tail = [value for value in graph.inputs if value in _needed(tail, graph.outputs)]
    return Parts(
        body=extract(model, body, inputs, outputs),
        head=extract(model, head, sources_of_head, inputs),
        tail=extract(model, tail, list(dict.fromkeys([*outputs, *sources_of_tail])), list(graph.outputs)),
    )


def _needed(nodes: Iterable[ir.Node], results: Iterable[ir.Value]) -> set[ir.Value]:
    return {*results, *(value for node in nodes for value in activations(node))}


def _refuse_gaps(
    graph: ir.Graph, part: set[ir.Node], results: Iterable[ir.Value], withheld: set[ir.Value], who: str, key: str
) -> None:
    gaps = _needed(part, results) & withheld
    if gaps:
        in_order = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        names = listing((repr(value.name) for value in in_order if value in gaps), most=20)
        raise UserError(f"`cut`: {who} {names}. Add them to `cut.{key}`, or cut elsewhere.")


def _announce(parts: Parts, cut: Cut) -> None:
    found = parts.describe()
    for side, verb, part, nothing in (
        ("inputs", "starts", "head", "the graph does no preprocessing of its own"),
        ("outputs", "ends", "tail", "the graph does no decoding"),
    ):
        if getattr(cut, side) == "auto":
            count = found[f"{part}_nodes"]
            reason = f"{count} nodes go to {part}.onnx" if count else nothing
            say(f"cut: the body {verb} at {listing(found[side], most=12)}; {reason}")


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
