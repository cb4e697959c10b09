"""Raises an old model to the first opset with per-channel quantization, and widens one in float16 to float32."""

from itertools import pairwise

import numpy as np
import onnx
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph.builder import Builder, Editor, set_attributes
from stages.lib.graph.nodes import attribute, constant, name_of, operands, source
from stages.lib.rewrite.passes import Rule
from stages.prepare.naming import Aliases, write_out

LOWEST_OPSET = 13
# onnx's converter stops at an operator that it does not know, but passes over those of another domain.
_RETIRED, _RUNTIME_ONLY = "edgekiln.retired", "edgekiln.runtime"
# ONNX Runtime writes these into models of any opset.
_RUNTIME_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")
_TO_THE_END = np.iinfo(np.int64).max
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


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
        if _is_retired(node) or (not node.domain and node.op_type in _RUNTIME_NORMS):
            node.domain = _RETIRED if _is_retired(node) else _RUNTIME_ONLY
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
    return raised, write_out(raised, {(_RETIRED, name): rule for name, rule in _SUCCESSORS.items()})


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


def correct_spatial_flags(model: ir.Model) -> None:
    """MXNet wrote `spatial=0` on ordinary batch normalization, which has one scale for each channel."""
    for node in model.graph.all_nodes():
        if node.op_type == "BatchNormalization" and attribute(node, "spatial") == 0:
            scale = constant(node.inputs[1])
            if scale is None or scale.ndim == 1:
                set_attributes(node, spatial=None)


def _is_retired(node: ir.Node) -> bool:
    if node.op_type == "BatchNormalization":
        return attribute(node, "spatial") == 0
    return not node.domain and node.op_type in _SUCCESSORS


def elementwise_batch_norm(node: ir.Node, build: Builder) -> ir.Value:
    x, scale, bias, mean, variance = operands(node)
    factor = build("Div", scale, build("Sqrt", build("Add", variance, attribute(node, "epsilon", 1e-5))))
    return build("Add", build("Mul", x, factor), build("Sub", bias, build("Mul", mean, factor)))


def affine(node: ir.Node, build: Builder) -> ir.Value:
    return build("Add", build("Mul", source(node), attribute(node, "alpha", 1.0)), attribute(node, "beta", 0.0))


def image_scaler(node: ir.Node, build: Builder) -> ir.Value:
    """`Scale` is the same without a bias."""
    scaled, bias = build("Mul", source(node), attribute(node, "scale", 1.0)), attribute(node, "bias")
    return build("Add", scaled, np.array(bias, np.float32).reshape(-1, 1, 1)) if bias else scaled


def crop(node: ir.Node, build: Builder) -> ir.Value:
    left, top, right, bottom = attribute(node, "border")
    size = attribute(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _TO_THE_END, -right or _TO_THE_END]
    return build("Slice", source(node), [top, left], ends, [2, 3])


def scaled_activation(node: ir.Node, build: Builder) -> ir.Value:
    inner = build("Mul", source(node), attribute(node, "beta", 1.0))
    curve = build("Tanh" if node.op_type == "ScaledTanh" else "Softplus", inner)
    return build("Mul", curve, attribute(node, "alpha", 1.0))


def upcast(model: ir.Model) -> bool:
    """Returns whether there was anything to widen. float32 holds every float16 exactly, so no weight changes."""
    changed = False
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            if value.const_value is not None and value.const_value.dtype == _HALF:
                value.const_value = _widened(value.const_value)
            if value.dtype == _HALF:
                value.dtype, changed = _FLOAT, True
        for node in graph:
            for name, given in list(node.attributes.items()):
                if given.type == ir.AttributeType.TENSOR and given.as_tensor().dtype == _HALF:
                    set_attributes(node, **{name: _widened(given.as_tensor())})
                    changed = True
                elif name in ("to", "dtype") and given.value == _HALF:
                    set_attributes(node, **{name: int(_FLOAT)})
                    changed = True
    return changed


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)


# For the operators of opsets 7 to 9 that the standard has since dropped, and that onnx's converter does not know.
_SUCCESSORS: dict[str, Rule] = {
    "Affine": affine,
    "BatchNormalization": elementwise_batch_norm,
    "Crop": crop,
    "DynamicSlice": lambda node, build: build("Slice", *node.inputs),
    "ImageScaler": image_scaler,
    "ParametricSoftplus": scaled_activation,
    "Scale": image_scaler,
    "ScaledTanh": scaled_activation,
}
