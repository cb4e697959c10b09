"""Splits a graph into head, body and tail, and checks that together they give the source's outputs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.core.console import say
from stages.lib.core.errors import UserError, listing
from stages.lib.core.target_settings import Cut
from stages.lib.graph import io
from stages.lib.graph.chain import Chain
from stages.lib.graph.difference import Difference
from stages.lib.graph.ends import body_inputs, body_outputs
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.proof import prove_same
from stages.lib.graph.runtime import Session
from stages.lib.graph.walk import activations, ancestors, name_of, reads


@dataclass
class Parts:
    """A cut always has a head and a tail, even if they only pass tensors through, so callers treat all cuts alike."""

    body: ir.Model
    head: ir.Model | None = None
    tail: ir.Model | None = None
    differences: dict[str, Difference] = field(default_factory=dict)
    """For each of the source's outputs, how far head, body and tail together differ from it."""

    @property
    def inputs(self) -> list[str]:
        return [name_of(value) for value in self.body.graph.inputs]

    @property
    def outputs(self) -> list[str]:
        return [name_of(value) for value in self.body.graph.outputs]

    @property
    def start_nodes(self) -> list[str]:
        inputs = set(self.body.graph.inputs)
        return [name_of(node) for node in self.body.graph if not inputs.isdisjoint(reads(node))]

    @property
    def end_nodes(self) -> list[str]:
        producers = (value.producer() for value in self.body.graph.outputs)
        return list(dict.fromkeys(name_of(node) for node in producers if node is not None))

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


def cut_model(prepared: Prepared, cut: Cut | None) -> Parts:
    """The parts are copies, so a caller may rewrite them."""
    if not cut:
        return Parts(prepared.model.clone())
    parts = split(prepared, cut)
    if "auto" in (cut.inputs, cut.outputs):
        _announce(parts, cut)
    chain, body = parts.chain(optimize=False), Session(parts.body, optimize=False)
    parts.differences = prove_same(
        Session(prepared.model, optimize=False).run,
        lambda feeds: chain.run(body, feeds),
        prepared.interface,
        "Cutting the model",
    )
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
        body=_extract(model, body, inputs, outputs),
        head=_extract(model, head, sources_of_head, inputs),
        tail=_extract(model, tail, list(dict.fromkeys([*outputs, *sources_of_tail])), list(graph.outputs)),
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


def _extract(
    model: ir.Model, members: Collection[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Model:
    nodes = [node for node in model.graph if node in members]
    used = dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs])
    view = ir.GraphView(
        inputs,
        outputs,
        nodes=nodes,
        initializers=[value for value in used if value.is_initializer()],
        opset_imports=dict(model.opset_imports),
        name=model.graph.name,
    )
    return ir.Model(
        view.clone(), ir_version=model.ir_version, producer_name="edgekiln", metadata_props=dict(model.metadata_props)
    )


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
