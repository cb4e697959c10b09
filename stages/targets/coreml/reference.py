"""Sets up the proof that each step of the conversion is held to, and proves the first step."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from stages.lib.convert.proof import SAME, Proof, Run
from stages.lib.convert.reference import REPORT, Replay, first_fault, is_stepped
from stages.lib.graph.nodes import attribute, dtype, name_of, shape, source
from stages.lib.graph.runtime import Session
from stages.targets.coreml.features import Arrays, Features
from stages.targets.coreml.picks import PICKED, PICKING_OPS, Picks, following


def start_proof(
    body: ir.Model,
    adapted: ir.Model,
    features: Features,
    samples: Iterable[tuple[Arrays, Arrays]],
    replay: Replay,
    synthetic: bool,
) -> Proof:
    """Each sample is a pair: the body's inputs, and the package's."""
    # The rule for `select_last_index` counts from the other end.
    picking = [node for node in body.graph if node.op_type in PICKING_OPS and not attribute(node, "select_last_index")]
    chosen = [name_of(node.outputs[-1]) for node in picking]
    session = Session(body, optimize=False, fetch=[*(output.tensor for output in features.outputs), *chosen])
    proof = Proof([], [], stepped=is_stepped(adapted.graph), synthetic=synthetic)
    for tensors, inputs in samples:
        results = session.run({name: _widened(array) for name, array in tensors.items()})
        proof.inputs.append(inputs | {PICKED + name: results[name] for name in chosen})
        proof.expected.append({each.name: each.from_tensor(results[each.tensor]) for each in features.outputs})

    def run(model: ir.Model) -> Run:
        return following(_TieFollowingSession(model, features).run)

    proof.require("the rewritten ONNX graph", run(adapted), SAME, REPORT, lambda: first_fault(proof, SAME, replay, run))
    return proof


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.kind == "f" else array


class _TieFollowingSession:
    """Runs a graph whose picking nodes follow the source's choice in a tie: one more run for each such node."""

    def __init__(self, model: ir.Model, features: Features) -> None:
        """Its inputs and outputs are those of `features`, in order, whatever their names are so far."""
        model = model.clone()
        graph = model.graph
        self._inputs = {name_of(value): each.name for value, each in zip(graph.inputs, features.inputs, strict=True)}
        self._outputs = dict(zip(features.output_types, map(name_of, graph.outputs), strict=True))
        self._nodes = [node for node in graph if node.op_type in PICKING_OPS]
        self._given = []
        for node in self._nodes:
            own = node.outputs[-1]
            given = ir.Value(name=f"given/{own.name}", shape=own.shape, type=own.type)
            own.replace_all_uses_with(given)
            graph.inputs.append(given)
            self._given.append(given)
        seen = [name_of(value) for node in self._nodes for value in (source(node), node.outputs[-1])]
        self._session = Session(model, optimize=False, fetch=[*self._outputs.values(), *seen])

    def run(self, feeds: Arrays, picks: Picks) -> Arrays:
        feeds = {name: feeds[feature] for name, feature in self._inputs.items()}
        feeds |= {name_of(value): np.zeros(shape(value), dtype(value)) for value in self._given}
        for node, given in zip(self._nodes, self._given, strict=True):
            results = self._session.run(feeds)
            scores, own = results[name_of(source(node))], results[name_of(node.outputs[-1])]
            feeds[name_of(given)] = picks.settle(
                scores, own, attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            )
        results = self._session.run(feeds)
        return {feature: results[name] for feature, name in self._outputs.items()}
