"""Raises an old model to the first opset with per-channel quantization."""

from itertools import pairwise

import onnx
import onnx_ir as ir

from stages.lib.core.errors import UserError
from stages.lib.graph.editing import Editor, set_attributes
from stages.lib.graph.nodes import attribute
from stages.lib.graph.walk import name_of

LOWEST_OPSET = 13


def raise_opset(model: ir.Model) -> ir.Model:
    opset = model.opset_imports.get("", LOWEST_OPSET)
    if opset >= LOWEST_OPSET:
        return model
    if opset < 10:
        # onnx replaces an Upsample with a node and a tensor of new names. An Identity keeps the user's valid.
        editor = Editor(model)
        for node in editor.nodes("Upsample"):
            _hand_names_to_identity(editor, node)
    try:
        raised = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), LOWEST_OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UserError(
            f"onnx cannot raise the model from opset {opset} to {LOWEST_OPSET}: {error}. Export it at opset 17."
        ) from None
    raised.metadata_props.update(model.metadata_props)
    if opset < 11:
        for node in raised.graph.all_nodes():
            if node.op_type == "Resize":
                _keep_old_sampling(node)
    return raised


def _hand_names_to_identity(editor: Editor, node: ir.Node) -> None:
    result = node.outputs[0]
    following = next((after for before, after in pairwise(editor.graph) if before is node), None)
    editor.replace_with_identity(following, result, result, node.name)
    node.name, result.name = f"{name_of(node)}_resize", f"{name_of(result)}_resized"


def _keep_old_sampling(node: ir.Node) -> None:
    """Opset 11 changed where Resize samples by default, and onnx's converter does not make up for it."""
    set_attributes(node, coordinate_transformation_mode="asymmetric")
    if attribute(node, "mode", "nearest") == "nearest":
        set_attributes(node, nearest_mode="floor")
