"""The proof's side in the onnx toolchain: what the source gives, and which pass first made a graph give something else.

A list of passes is proven once, at its end. Only if that fails is it run again, with a proof after every change.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from stages.lib.convert.compare import Finding
from stages.lib.convert.proof import FLOAT_SAMPLES, SAME, UNCHANGED, Proof, Run, Standard
from stages.lib.declare.errors import UserError
from stages.lib.declare.target import Cut
from stages.lib.graph.boundary import SELECTING
from stages.lib.graph.builder import Watch
from stages.lib.graph.cut import Parts, parts_of
from stages.lib.graph.interface import Interface, probe_feeds
from stages.lib.graph.nodes import attribute, descendants, dtype, kind, name_of, scalar, shape_of, source, typical_shape
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import Session
from stages.lib.graph.session import BaseSession, Chain, RuntimeRefusal
from stages.lib.step.console import say
from stages.lib.step.predictor import Arrays

Replay = Callable[[Watch], object]
"""Makes the same changes again, from the start."""

PROBES = 2
REPORT = "This is a fault in edgekiln: please report it. A `cut` that leaves out the nodes at fault gets past it."
# Scores this close, as a share of their size, may be ranked either way by another kernel.
_TIE = 1e-5
# How many more samples are tried, to find some without a tie.
_SPARE_SAMPLES = 5
_STEPS = ("Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod", "Round", "Sign")


def probes(interface: Interface) -> list[Arrays]:
    """For the stages that read no samples. A graph with open axes gets its last probe at another size."""
    other = opened["other_shapes"] if (opened := interface["open"]) else None
    return [probe_feeds(interface, seed, other if seed == PROBES - 1 else None) for seed in range(PROBES)]


def runner(model: ir.Model, names: Sequence[str] = ()) -> Run:
    """Runs the model as it is now, with no optimization. With `names`, its outputs are called that, in order."""
    session = Session(model, optimize=False)
    types = {name_of(value): dtype(value) for value in model.graph.inputs if isinstance(value.type, ir.TensorType)}

    def run(feeds: Arrays) -> Arrays:
        results = session.run({name: np.asarray(feeds[name], types.get(name)) for name in session.inputs})
        return dict(zip(names, map(results.__getitem__, session.outputs), strict=True)) if names else results

    return run


def reference(
    model: ir.Model,
    samples: Iterable[Arrays],
    count: int = FLOAT_SAMPLES,
    run: Run | None = None,
    synthetic: bool = False,
) -> Proof:
    """A proof on `count` of the samples. `run` gives the source's outputs, if `model` is not the source itself."""
    is_tied, untied, tied = _tie_finder(model), list[Arrays](), list[Arrays]()
    for feeds in itertools.islice(samples, count + _SPARE_SAMPLES):
        (tied if is_tied(feeds) else untied).append(
            {name_of(each): feeds[name_of(each)] for each in model.graph.inputs}
        )
        if len(untied) == count:
            break
    inputs, run = [*untied, *tied][:count], run or runner(model)
    stepped = is_stepped(model.graph, "ArgMax", "ArgMin")
    expected = [dict(run(feeds)) for feeds in inputs]
    return Proof(inputs, expected, [], picked_outputs(model.graph), stepped, synthetic, len(untied))


def is_stepped(graph: ir.Graph, *others: str) -> bool:
    """Whether the last bit of a float can change a result by a whole step, also through these other operators."""

    def is_float(value: ir.Value) -> bool:
        return value.dtype is not None and value.dtype.is_floating_point()

    nodes = (node for node in graph.all_nodes() if kind(node) in (*_STEPS, *others, "Cast") and is_float(source(node)))
    return any(kind(node) != "Cast" or not is_float(node.outputs[0]) for node in nodes)


def picked_outputs(graph: ir.Graph) -> list[str]:
    """Those that follow a selection and have a row for each thing selected, and those whose size the data decide."""
    selecting = [node for node in graph if kind(node) in SELECTING]
    after = descendants(graph, (value for node in selecting for value in node.outputs)).union(selecting)
    counts = {scalar(node.inputs[1]) for node in selecting if kind(node) == "TopK"}
    any_count = any(kind(node) != "TopK" for node in selecting)

    def is_picked(value: ir.Value) -> bool:
        sizes = shape_of(value)
        if sizes is None or any(
            size is None and each == 1 for size, each in zip(sizes, typical_shape(value), strict=True)
        ):
            return value.producer() in after or sizes is not None
        return value.producer() in after and (any_count or not counts.isdisjoint(sizes[:2]))

    return [name_of(value) for value in graph.outputs if is_picked(value)]


def _tie_finder(model: ir.Model) -> Callable[[Arrays], bool]:
    """Whether a sample has a tie between the last score that a TopK takes and the first that it leaves."""
    nodes = [node for node in model.graph if kind(node) == "TopK" and source(node).dtype == ir.DataType.FLOAT]
    if not nodes:
        return lambda feeds: False
    session = Session(
        model, optimize=False, fetch=[name_of(v) for node in nodes for v in (source(node), node.outputs[0])]
    )

    def is_tied(feeds: Arrays) -> bool:
        arrays = session.run(feeds)
        for node in nodes:
            scores, axis = arrays[name_of(source(node))], attribute(node, "axis", -1)
            count = arrays[name_of(node.outputs[0])].shape[axis]
            if 0 < count < scores.shape[axis]:
                ranked = np.sort(-scores if attribute(node, "largest", 1) else scores, axis, kind="stable")
                if np.isclose(ranked.take(count - 1, axis), ranked.take(count, axis), rtol=_TIE, atol=0).any():
                    return True
        return False

    return is_tied


class _Found(UserError):
    """Ends a replay."""


def first_fault(proof: Proof, standard: Standard, replay: Replay, run: Callable[[ir.Model], Run] | None = None) -> str:
    """A sentence that names the first change after which the standard is not met, or nothing if there is none."""

    def watch(change: str, model: ir.Model) -> None:
        with suppress(RuntimeRefusal):
            if proof.passes(run(model) if run else runner(model, [*proof.expected[0]]), standard):
                return
        raise _Found(f"The outputs first differ after {change}.")

    say("The outputs differ. Looking for the pass that changed them.")
    try:
        replay(watch)
    except _Found as found:
        return str(found)
    return ""


def prove_graph(
    proof: Proof, label: str, model: ir.Model, replay: Replay, standard: Standard = SAME, advice: str = REPORT
) -> None:
    """For a graph that passes have rewritten."""
    run = runner(model, [*proof.expected[0]])
    proof.require(label, run, standard, advice, lambda: first_fault(proof, standard, replay))


def prove_parts(prepared: Prepared, chain: Chain, body: BaseSession) -> list[Finding]:
    proof = reference(prepared.model, probes(prepared.interface))
    advice = "A model that draws random numbers cannot be checked; otherwise cut elsewhere."
    return proof.require("the model, once it is cut,", lambda feeds: chain.run(body, feeds), UNCHANGED, advice)


def cut_model(prepared: Prepared, cut: Cut | None) -> Parts:
    """Head, body and tail, proven to give the source's outputs together. A caller may rewrite them."""
    parts = parts_of(prepared, cut)
    if cut:
        prove_parts(prepared, parts.chain(optimize=False), Session(parts.body, optimize=False))
    return parts
