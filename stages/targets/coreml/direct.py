"""The default route to MIL: onnx2coreml, with lowerings of our own where it has none, or a wrong or wasteful one."""

from collections.abc import Callable
from typing import Any

import onnx
from onnx2coreml import Converter

from stages.lib.convert.proof import Proof
from stages.targets.coreml.backend import to_program
from stages.targets.coreml.features import Features
from stages.targets.coreml.tools import Program, Var, ct, mb, types


def convert(model: onnx.ModelProto, features: Features, target: str, proof: Proof) -> Program:
    converter = Converter()
    for op_type, lowering in LOWERINGS.items():
        converter.register(op_type)(_adapted(lowering))
    return to_program(converter.to_mil(model, target=ct.target[target], fuse=False), target, proof.stepped)


def _adapted(lowering: Callable[..., Var]) -> Callable[[Any, onnx.NodeProto], Var]:
    """A lowering takes the name of its result, then the node's inputs, then its attributes by name."""

    def lower(context: Any, node: onnx.NodeProto) -> Var:
        values = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}
        return lowering(node.output[0], *(context.values_map.get(name) for name in node.input), **attributes)

    return lower


def divide(name: str, x: Var, y: Var) -> Var:
    """ONNX rounds a quotient of integers towards zero."""
    if types.is_float(x.dtype):
        return mb.real_div(x=x, y=y, name=name)
    return mb.mul(x=mb.floor_div(x=mb.abs(x=x), y=mb.abs(x=y)), y=mb.mul(x=mb.sign(x=x), y=mb.sign(x=y)), name=name)


def clip(name: str, x: Var, low: Var, high: Var) -> Var:
    if (low.val, high.val) == (0, 6):
        return mb.relu6(x=x, name=name)
    return mb.clip(x=x, alpha=low.val.item(), beta=high.val.item(), name=name)


def cumulative_sum(name: str, x: Var, axis: Var, exclusive: int = 0, reverse: int = 0) -> Var:
    return mb.cumsum(x=x, axis=axis.val.item(), exclusive=bool(exclusive), reverse=bool(reverse), name=name)


def depth_to_space(name: str, x: Var, blocksize: int, mode: str) -> Var:
    return mb.pixel_shuffle(x=x, upscale_factor=blocksize, name=name)


def gelu(name: str, x: Var, approximate: str = "none") -> Var:
    return mb.gelu(x=x, mode="TANH_APPROXIMATION" if approximate == "tanh" else "EXACT", name=name)


def prelu(name: str, x: Var, slope: Var) -> Var:
    return mb.prelu(x=x, alpha=slope.val.reshape(-1), name=name)


def pad(name: str, x: Var, pads: Var, fill: Var | None = None, mode: str = "constant") -> Var:
    widths = pads.val.reshape(2, -1).T
    if mode == "constant":
        return mb.pad(x=x, pad=widths.ravel(), constant_val=0.0 if fill is None else fill.val.item(), name=name)
    return mb.pad(x=x, pad=widths[-2:].ravel(), mode="replicate" if mode == "edge" else mode, name=name)


def reshape(name: str, x: Var, dims: Var, allowzero: int = 0) -> Var:
    return mb.reshape(x=x, shape=dims, name=name) if len(dims.val) else mb.squeeze(x=x, name=name)


def resize(name: str, x: Var, roi: None, scales: None, sizes: Var, mode: str, **rest: str) -> Var:
    """The three forms that the rule leaves. Whole factors get the ops that coremltools gives PyTorch's."""
    height, width = sizes.val[-2:].tolist()
    aligned = rest["coordinate_transformation_mode"] == "align_corners"
    factors = {"scale_factor_height": height // x.shape[-2], "scale_factor_width": width // x.shape[-1]}
    if mode == "nearest":
        return mb.upsample_nearest_neighbor(x=x, **factors, name=name)
    if height % x.shape[-2] == 0 and width % x.shape[-1] == 0:
        return mb.upsample_bilinear(x=x, **factors, align_corners=aligned, name=name)
    sampling = "STRICT_ALIGN_CORNERS" if aligned else "UNALIGN_CORNERS"
    return mb.resize_bilinear(
        x=x, target_size_height=height, target_size_width=width, sampling_mode=sampling, name=name
    )


LOWERINGS: dict[str, Callable[..., Var]] = {
    "Clip": clip,
    "CumSum": cumulative_sum,
    "DepthToSpace": depth_to_space,
    "Div": divide,
    "Gelu": gelu,
    "PRelu": prelu,
    "Pad": pad,
    "Reshape": reshape,
    "Resize": resize,
}
