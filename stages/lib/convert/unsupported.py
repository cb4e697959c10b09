"""The one report of the nodes that a target cannot build, with a cut that leaves them out."""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from stages.lib.declare.errors import UserError, listing
from stages.lib.graph.boundary import network_nodes
from stages.lib.graph.nodes import (
    activations,
    ancestors,
    descendants,
    has_constants,
    is_static,
    is_used,
    name_of,
    operands,
    shape,
)

Problems = dict[str, tuple[str, str]]
"""For each node, by the name that the user knows: its operator, and the reason in a few words."""

_KNOWN_BY_SHAPE = ("Shape", "Size", "Range", "ConstantOfShape")


def obstacle(
    node: ir.Node, converted: Collection[str], rewritten: Collection[str], with_constants: Collection[str]
) -> str | None:
    """Why a converter of static graphs cannot take a node that the rules have left, or None if it can.

    The collections hold operators: those that it converts, those that have a rule, and those in which every input but
    the first must be a constant. The reason is empty where the fault lies with an earlier node.
    """
    known = any(node.op_type in each for each in (converted, rewritten, _KNOWN_BY_SHAPE))
    if node.domain:
        return f"an operator of the domain {node.domain}"
    if node.op_type in ("If", "Loop", "Scan"):
        return "control flow"
    if not all(map(is_static, operands(node))):
        return "" if known else "edgekiln has no conversion for it"
    if not all(map(is_static, (node.outputs[0], *filter(is_used, node.outputs)))):
        return "its output's shape depends on the data"
    if node.op_type not in converted:
        return "not with these attributes or inputs" if known else "edgekiln has no conversion for it"
    if any(0 in shape(value) for value in filter(is_static, node.outputs)):
        return "its result is empty"
    if node.op_type in with_constants and not has_constants(node):
        return "only its first input may be computed"
    return None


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
