"""Raises an old model to the first opset with per-channel quantization."""

from itertools import pairwise

import onnx
import onnx_ir as ir

from stages.lib.core.errors import UserError
from stages.lib.graph.editing import Editor, set_attributes
from stages.lib.graph.nodes import attribute, constant
from stages.lib.graph.walk import name_of
from stages.prepare import fused, retired
from stages.prepare.naming import Aliases
from stages.prepare.rewriting import rewrite

LOWEST_OPSET = 13
# onnx's converter stops at an operator that it does not know, but passes over those of another domain.
_RETIRED, _RUNTIME_ONLY = "edgekiln.retired", "edgekiln.runtime"


def raise_opset(model: ir.Model) -> tuple[ir.Model, Aliases]:
    opset = model.opset_imports.get("", LOWEST_OPSET)
    if opset >= LOWEST_OPSET:
        return model, {}
    # onnx gives the successors of these operators new node and tensor names. An Identity keeps the old names valid.
    editor = Editor(model)
    for node in editor.nodes("Upsample", "Scatter"):
        _hand_names_to_identity(editor, node)
    for node in model.graph.all_nodes():
        if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            _use_half_pixel(node)
        if retired.is_retired(node) or (not node.domain and ("", node.op_type) in fused.RULES):
            node.domain = _RETIRED if retired.is_retired(node) else _RUNTIME_ONLY
            model.opset_imports[node.domain] = 1
    try:
        raised = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), LOWEST_OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UserError(
            f"onnx cannot raise the model from opset {opset} to {LOWEST_OPSET}: {error}. Export it at opset 17."
        ) from None
    raised.metadata_props.update(model.metadata_props)
    for node in raised.graph.all_nodes():
        if node.domain == _RUNTIME_ONLY:
            node.domain = ""
        elif node.op_type == "Resize" and opset < 11:
            _keep_old_sampling(node)
    return raised, rewrite(raised, {(_RETIRED, name): rule for name, rule in retired.RULES.items()})


def _hand_names_to_identity(editor: Editor, node: ir.Node) -> None:
    result = node.outputs[0]
    following = next((after for before, after in pairwise(editor.graph) if before is node), None)
    editor.replace_with_identity(following, result, result, node.name)
    node.name, result.name = f"{name_of(node)}_resize", f"{name_of(result)}_resized"


def _use_half_pixel(node: ir.Node) -> None:
    """Opset 13 dropped this mode of tf2onnx. It lies half a pixel past `half_pixel`, which rounding makes up for."""
    same_pixel = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
    rounding = same_pixel.get(attribute(node, "nearest_mode", "round_prefer_floor"))
    if rounding and attribute(node, "mode", "nearest") == "nearest":
        set_attributes(node, coordinate_transformation_mode="half_pixel", nearest_mode=rounding)


def _keep_old_sampling(node: ir.Node) -> None:
    """Opset 11 changed where Resize samples by default, and onnx's converter does not make up for it."""
    set_attributes(node, coordinate_transformation_mode="asymmetric")
    if attribute(node, "mode", "nearest") == "nearest":
        scales = constant(node.inputs[2])
        shrinks = scales is not None and scales.max() <= 1 and scales.min() < 1
        set_attributes(node, nearest_mode="ceil" if shrinks else "floor")
