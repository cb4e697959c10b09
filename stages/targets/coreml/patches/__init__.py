"""Rewrites an ONNX graph into the forms that both converters, and Core ML, read correctly. Results do not change."""

from stages.lib.graph import decompose
from stages.lib.graph.builder import Patch
from stages.lib.graph.editing import Editor
from stages.targets.coreml.patches import arithmetic, composites, layout, resize, windows

PATCHES: dict[str, Patch] = {
    **decompose.PATCHES,
    **arithmetic.PATCHES,
    **composites.PATCHES,
    **layout.PATCHES,
    **resize.PATCHES,
    **windows.PATCHES,
}


def patch(editor: Editor) -> None:
    decompose.decompose(editor, PATCHES)
