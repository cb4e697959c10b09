"""Rewrites an ONNX graph into the operators that `lowering` converts. Results do not change."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from stages.lib.graph import decompose
from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.editing import Editor
from stages.targets.litert.patches import functions, indexing, resize, windows
from stages.targets.litert.patches.activations import mark_activations

PATCHES: dict[str, Patch] = {
    **decompose.PATCHES,
    **functions.PATCHES,
    **indexing.PATCHES,
    **resize.PATCHES,
    **windows.PATCHES,
}
del PATCHES["HardSwish"]


def patched(model: ir.Model) -> ir.Model:
    """A copy. A tensor keeps its name wherever it still exists, so that its range can still be looked up."""
    editor = Editor(model.clone())
    mark_activations(editor.graph)
    decompose.decompose(editor, {name: functools.partial(_keeping_names, rule) for name, rule in PATCHES.items()})
    return editor.model


def _keeping_names(rule: Patch, node: ir.Node, build: Builder) -> ir.Value | Sequence[ir.Value] | None:
    if node.meta.get("absorbed") or (result := rule(node, build)) is None:
        return None
    for old, new in zip(node.outputs, [result] if isinstance(result, ir.Value) else result, strict=False):
        if new.producer() in build.added and old.name:
            old.name, new.name = new.name, old.name
    return result
