"""Unique node names, and a record of what the source's names have become."""

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from stages.lib.graph.builder import ORIGIN, Editor, Watch
from stages.lib.graph.layers import LAYER_KINDS
from stages.lib.graph.nodes import ancestors, name_of, reads
from stages.lib.rewrite.passes import Rule, apply_rule

Aliases = dict[str, list[str]]
"""For a node name of the source, the nodes that it now means."""


def name_nodes(model: ir.Model) -> Aliases:
    """Gives every node a unique name, such as Conv_12. A name that several nodes had becomes an alias for them all."""
    nodes = list(model.graph.all_nodes())
    taken = {name_of(node) for node in nodes}
    holders: Aliases = defaultdict(list)
    for position, node in enumerate(nodes):
        given = name_of(node)
        if not given or given in holders:
            node.name = f"{given or node.op_type}_{position}"
            while node.name in taken:
                node.name += "_"
            taken.add(node.name)
        holders[given].append(name_of(node))
    return {given: names for given, names in holders.items() if given and len(names) > 1}


def inline_functions(model: ir.Model) -> Aliases:
    """Inlines local functions. The name of each call becomes an alias for the nodes that replace it."""
    if not model.functions:
        return {}
    calls = {
        name_of(node): ([name_of(value) for value in reads(node)], [name_of(value) for value in node.outputs])
        for node in model.graph
        if node.op_identifier() in model.functions
    }
    InlinePass()(model)
    name_nodes(model)
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    aliases = {}
    for call, ends in calls.items():
        inputs, outputs = ({values[name] for name in names if name in values} for names in ends)
        aliases[call] = sorted(name_of(node) for node in ancestors(outputs, inputs))
    return aliases


def chained(earlier: Aliases, later: Aliases) -> Aliases:
    """The aliases after two changes in a row."""
    return later | {name: [new for old in nodes for new in later.get(old, [old])] for name, nodes in earlier.items()}


def surviving(aliases: Aliases, source_names: list[str], model: ir.Model) -> Aliases:
    """The aliases of the finished graph. A node that was folded away gets an empty one, so naming it is no error."""
    present = {name_of(node) for node in model.graph.all_nodes()}
    gone: Aliases = {name: [] for name in source_names if name not in present}
    return gone | {name: [node for node in nodes if node in present] for name, nodes in aliases.items()}


def write_out(model: ir.Model, rules: Mapping[tuple[str, str], Rule], watch: Watch | None = None) -> Aliases:
    """Applies `rules`, by domain and operator, in every graph. A node's name becomes an alias for its parts."""
    editor, aliases = Editor(model, watch=watch), {}
    for node in list(model.graph.all_nodes()):
        rule = rules.get((node.domain, node.op_type))
        if rule and node.graph is not None and (parts := apply_rule(editor, rule, node, name_of(node))):
            next((part for part in parts if part.op_type in LAYER_KINDS), parts[-1]).name = node.name
            aliases[name_of(node)] = [name_of(part) for part in parts]
            # From here on, each part is a node of the user's.
            for part in parts:
                ORIGIN.set(part, None)
    if aliases:
        editor.tidy()
    return aliases
