"""Records the source's outputs, which each step of the conversion is checked against, and checks the first step."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from stages.lib.graph.nodes import attribute, dtype, shape, source
from stages.lib.graph.runtime import Session
from stages.lib.graph.walk import name_of
from stages.targets.coreml.adapt import is_probability
from stages.targets.coreml.features import Arrays, Features
from stages.targets.coreml.handoff import Handoff
from stages.targets.coreml.parity import Parity
from stages.targets.coreml.picks import PICKING_OPS, Picks

STEPS = {"Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod", "Round", "Sign"}


def write_reference(handoff: Handoff, body: ir.Model, features: Features, samples: Iterable[Arrays]) -> None:
    """`samples` holds the body's inputs."""
    # The rule for `select_last_index` counts from the other end.
    picking = [node for node in body.graph if node.op_type in PICKING_OPS and not attribute(node, "select_last_index")]
    chosen = [name_of(node.outputs[-1]) for node in picking]
    session = Session(body, optimize=False, fetch=[*(output.tensor for output in features.outputs), *chosen])
    for index, tensors in enumerate(samples):
        results = session.run(tensors)
        handoff.write(
            "expected", index, {each.name: each.from_tensor(results[each.tensor]) for each in features.outputs}
        )
        handoff.write("picks", index, {name: results[name] for name in chosen})


def check_rewriting(handoff: Handoff, adapted: ir.Model, features: Features, synthetic: bool) -> None:
    stepped = any(_is_step(node) for node in adapted.graph)
    probabilities = [name_of(value) for value in adapted.graph.outputs if is_probability(value)]
    probabilities += [features.outputs[0].name] if features.nms else []
    parity = Parity.start(handoff, synthetic=synthetic, stepped=stepped, probabilities=probabilities)
    parity.require_same(
        "onnx",
        _TieFollowingSession(adapted).run,
        "This is a fault in edgekiln's rewriting: please report it. A `cut` before the op at fault gets past it.",
    )


def _is_step(node: ir.Node) -> bool:
    if node.op_type not in (*STEPS, "Cast") or dtype(source(node)).kind != "f":
        return False
    return node.op_type != "Cast" or dtype(node.outputs[0]).kind != "f"


class _TieFollowingSession:
    """Runs a graph whose picking nodes follow the source's choice in a tie: one more run for each such node."""

    def __init__(self, model: ir.Model) -> None:
        model = model.clone()
        graph = model.graph
        self._outputs = [name_of(value) for value in graph.outputs]
        self._nodes = [node for node in graph if node.op_type in PICKING_OPS]
        self._given = []
        for node in self._nodes:
            own = node.outputs[-1]
            given = ir.Value(name=f"given/{own.name}", shape=own.shape, type=own.type)
            own.replace_all_uses_with(given)
            graph.inputs.append(given)
            self._given.append(given)
        seen = [name_of(value) for node in self._nodes for value in (source(node), node.outputs[-1])]
        self._session = Session(model, optimize=False, fetch=self._outputs + seen)

    def run(self, feeds: Arrays, picks: Picks) -> Arrays:
        feeds = feeds | {name_of(value): np.zeros(shape(value), dtype(value)) for value in self._given}
        for node, given in zip(self._nodes, self._given, strict=True):
            results = self._session.run(feeds)
            scores, own = results[name_of(source(node))], results[name_of(node.outputs[-1])]
            feeds[name_of(given)] = picks.settle(
                scores, own, attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            )
        return self._session.run(feeds)
