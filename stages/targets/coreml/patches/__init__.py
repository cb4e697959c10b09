"""Rewrites an ONNX graph into the forms that both converters, and Core ML, read rightly. Results do not change."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from stages.targets.coreml.patches import (
    arithmetic,
    composites,
    einsum,
    layout,
    ranks,
    recurrent,
    regions,
    resize,
    scatter,
    windows,
)
from stages.targets.coreml.patches.builder import Builder, Patch, is_static, operands

PATCHES: dict[str, Patch] = {
    **arithmetic.PATCHES,
    **composites.PATCHES,
    **einsum.PATCHES,
    **layout.PATCHES,
    **recurrent.PATCHES,
    **regions.PATCHES,
    **resize.PATCHES,
    **scatter.PATCHES,
    **windows.PATCHES,
}


def patch(model: ir.Model) -> None:
    """A node that no patch can mend is left as it is, for `support` to report."""
    RemoveUnusedNodesPass()(model)
    for node in list(model.graph):
        _patch_node(model.graph, node)
    RemoveUnusedNodesPass()(model)


def _patch_node(graph: ir.Graph, node: ir.Node) -> None:
    used = [value for index, value in enumerate(node.outputs) if index == 0 or value.uses() or value.is_graph_output()]
    if node.domain or not all(is_static(value) for value in (*operands(node), *used)):
        return
    for rewrite in filter(None, (PATCHES.get(node.op_type), ranks.lower_rank)):
        builder = Builder(graph, node)
        result = rewrite(node, builder)
        if result is not None:
            _replace(node, [result] if isinstance(result, ir.Value) else list(result), builder)
            for added in builder.added:
                _patch_node(graph, added)
            return


def _replace(node: ir.Node, values: list[ir.Value], builder: Builder) -> None:
    for old, new in zip(node.outputs, values, strict=False):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    builder.graph.remove(node, safe=True)
