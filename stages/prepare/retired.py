"""Operators of opsets 7 to 9 that the standard has since dropped, and that onnx's converter has no successor for."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.editing import set_attributes
from stages.lib.graph.nodes import attribute, constant, operands, source
from stages.prepare.rewriting import Rule, Writer

_TO_THE_END = np.iinfo(np.int64).max


def correct_spatial_flags(model: ir.Model) -> None:
    """MXNet wrote `spatial=0` on ordinary batch normalization, which has one scale for each channel."""
    for node in model.graph.all_nodes():
        if node.op_type == "BatchNormalization" and attribute(node, "spatial") == 0:
            scale = constant(node.inputs[1])
            if scale is None or scale.ndim == 1:
                set_attributes(node, spatial=None)


def is_retired(node: ir.Node) -> bool:
    if node.op_type == "BatchNormalization":
        return attribute(node, "spatial") == 0
    return not node.domain and node.op_type in RULES


def elementwise_batch_norm(node: ir.Node, write: Writer) -> ir.Value:
    x, scale, bias, mean, variance = operands(node)
    factor = write("Div", scale, write("Sqrt", write("Add", variance, attribute(node, "epsilon", 1e-5))))
    return write("Add", write("Mul", x, factor), write("Sub", bias, write("Mul", mean, factor)))


def affine(node: ir.Node, write: Writer) -> ir.Value:
    return write("Add", write("Mul", source(node), attribute(node, "alpha", 1.0)), attribute(node, "beta", 0.0))


def image_scaler(node: ir.Node, write: Writer) -> ir.Value:
    """`Scale` is the same without a bias."""
    scaled, bias = write("Mul", source(node), attribute(node, "scale", 1.0)), attribute(node, "bias")
    return write("Add", scaled, np.array(bias, np.float32).reshape(-1, 1, 1)) if bias else scaled


def crop(node: ir.Node, write: Writer) -> ir.Value:
    left, top, right, bottom = attribute(node, "border")
    size = attribute(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _TO_THE_END, -right or _TO_THE_END]
    return write("Slice", source(node), [top, left], ends, [2, 3])


def scaled_activation(node: ir.Node, write: Writer) -> ir.Value:
    inner = write("Mul", source(node), attribute(node, "beta", 1.0))
    curve = write("Tanh" if node.op_type == "ScaledTanh" else "Softplus", inner)
    return write("Mul", curve, attribute(node, "alpha", 1.0))


RULES: dict[str, Rule] = {
    "Affine": affine,
    "BatchNormalization": elementwise_batch_norm,
    "Crop": crop,
    "DynamicSlice": lambda node, write: write("Slice", *node.inputs),
    "ImageScaler": image_scaler,
    "ParametricSoftplus": scaled_activation,
    "Scale": image_scaler,
    "ScaledTanh": scaled_activation,
}
