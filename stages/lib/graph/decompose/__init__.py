"""Operators written in terms of simpler ones, for the targets that convert a graph. Results do not change."""

from collections.abc import Mapping

import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.decompose import (
    arithmetic,
    composites,
    einsum,
    layout,
    ranks,
    recurrent,
    regions,
    scatter,
    windows,
)
from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import is_static, operands

PATCHES: dict[str, Patch] = {
    **arithmetic.PATCHES,
    **composites.PATCHES,
    **einsum.PATCHES,
    **layout.PATCHES,
    **recurrent.PATCHES,
    **regions.PATCHES,
    **scatter.PATCHES,
    **windows.PATCHES,
}


def decompose(editor: Editor, patches: Mapping[str, Patch]) -> None:
    """A node that no patch can fix is left as it is, for the target to report."""
    editor.tidy()
    for node in list(editor.graph):
        _patch_node(editor, node, patches)
    editor.tidy()


def _patch_node(editor: Editor, node: ir.Node, patches: Mapping[str, Patch]) -> None:
    used = [value for index, value in enumerate(node.outputs) if index == 0 or value.uses() or value.is_graph_output()]
    if node.domain or not all(is_static(value) for value in (*operands(node), *used)):
        return
    for rewrite in filter(None, (patches.get(node.op_type), ranks.lower_rank)):
        builder = Builder(editor, node)
        result = rewrite(node, builder)
        if result is not None:
            editor.replace_node(node, [result] if isinstance(result, ir.Value) else result)
            for added in builder.added:
                _patch_node(editor, added, patches)
            return
