"""The one report of the nodes that a target cannot build, with a cut that leaves them out."""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from stages.lib.declare.errors import UserError, listing
from stages.lib.graph.boundary import network_nodes
from stages.lib.graph.nodes import activations, ancestors, descendants, name_of

Problems = dict[str, tuple[str, str]]
"""For each node, by the name that the user knows: its operator, and the reason in a few words."""


def unsupported(heading: str, problems: Problems, whole: ir.Graph, artifact: str, *remedies: str) -> UserError:
    """`whole` is the model before any cut, since the suggested cut must use its names."""
    originals, groups = {name_of(node): node for node in whole}, defaultdict(list)
    for name, (op_type, reason) in problems.items():
        groups[f"{originals[name].op_type if name in originals else op_type} ({reason})"].append(name)
    lines = [f"  {what}: {listing(names, 5)}" for what, names in groups.items()]
    blocked = [originals[name] for name in problems if name in originals]
    return UserError("\n".join([heading, *lines, *remedies, _cut_advice(whole, blocked, artifact)]))


def _cut_advice(graph: ir.Graph, blocked: Collection[ir.Node], artifact: str) -> str:
    if not blocked:
        return "Set `cut` so that it leaves them out, or ends where the tensors have fewer axes."
    ships = f"ships beside {artifact} as {{}}.onnx, for the app to run or to reimplement."
    network = network_nodes(graph)
    after = {*blocked, *descendants(graph, (value for node in blocked for value in node.outputs))}
    if network.isdisjoint(after):
        return f"`cut: {{outputs: auto}}` leaves them all out. What follows the cut {ships.format('tail')}"
    before = ancestors(value for node in blocked for value in node.outputs)
    # Cut on the side that leaves more nodes in the artifact.
    side, outside, end = ("outputs", after, "tail") if len(after) <= len(before) else ("inputs", before, "head")
    if len(outside) == len(graph):
        return "No cut leaves them out. Export the model without them."
    if side == "outputs":
        edge = [*(value for node in graph if node in after for value in activations(node)), *graph.outputs]
        edge = [value for value in edge if value.producer() is not None and value.producer() not in after]
    else:
        edge = [value for node in graph if node not in before for value in activations(node)]
        edge = [value for value in edge if value.producer() is None or value.producer() in before]
    names = ", ".join(f'"{name}"' for name in dict.fromkeys(name_of(value) for value in edge))
    return (
        f"`cut: {{{side}: [{names}]}}` leaves them out, with {len(outside)} of the {len(graph)} nodes. "
        f"That part {ships.format(end)}"
    )
