"""Operators written in terms of simpler ones, for the targets that convert a graph. Results do not change."""

from collections.abc import Mapping

import onnx_ir as ir

from stages.lib.graph.builder import Editor, origin_of
from stages.lib.graph.nodes import is_static, is_used, operands
from stages.lib.rewrite import arithmetic, composites, einsum, layout, ranks, recurrent, regions, windows
from stages.lib.rewrite.passes import Pass, Rule, apply_rule

SHARED_RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **composites.RULES,
    **einsum.RULES,
    **layout.RULES,
    **recurrent.RULES,
    **regions.RULES,
    **windows.RULES,
}


def decomposition(rules: Mapping[str, Rule]) -> Pass[Editor]:
    """A pass that applies these rules, by operator, to every node and to the nodes that they build.

    A node that no rule can mend is left as it is, for the target to report.
    """

    def decompose(editor: Editor) -> None:
        editor.tidy()
        pending = list(reversed(editor.graph))
        while pending:
            node = pending.pop()
            if not editor.is_free(node, node.op_type) or not _has_static_shapes(node):
                continue
            for rule in filter(None, (rules.get(node.op_type), ranks.lower_rank)):
                if (added := apply_rule(editor, rule, node, origin_of(node))) is not None:
                    pending += reversed(added)
                    break
        editor.tidy()

    return decompose


def _has_static_shapes(node: ir.Node) -> bool:
    """An output that the model leaves out has no name."""
    results = [value for value in node.outputs if is_used(value) or (value.name and value is node.outputs[0])]
    return all(map(is_static, (*operands(node), *results)))
