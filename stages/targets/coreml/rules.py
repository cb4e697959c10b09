"""Rewrites an ONNX graph into the forms that both converters, and Core ML, read correctly, and reports what is left.

Results do not change.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.convert.unsupported import obstacle, unsupported
from stages.lib.declare.errors import listing
from stages.lib.graph.builder import Builder, Note, origin_of, set_attributes
from stages.lib.graph.nodes import (
    attribute,
    constant,
    dtype,
    has_constants,
    operand,
    operands,
    shape,
    source,
)
from stages.lib.rewrite.arithmetic import clip_by_max_and_min
from stages.lib.rewrite.decompose import ELEMENTWISE, MAX_RANK, REDUCTIONS, SHARED_RULES, has_too_many_axes
from stages.lib.rewrite.passes import Rule
from stages.lib.rewrite.sampling import SAME_WEIGHT, apply_maps, axis_maps
from stages.lib.rewrite.windows import (
    Window,
    cropped_conv_transpose,
    dilated_maximum,
    maximum_with_indices,
    padded_pool,
    transposed_crops,
    window_pads,
)
from stages.lib.step.console import warn
from stages.targets.coreml.kernels import linear_weights, repeat_weights

FP16_MAX = float(np.finfo(np.float16).max)
NATIVE = Note[bool]("native")
"""On a Resize that Core ML's own op computes."""
# Every input but the first must be a constant.
WITH_CONSTANTS = REDUCTIONS | {
    "ConvTranspose", "CumSum", "InstanceNormalization", "LayerNormalization", "PRelu", "Pad", "Reshape", "Resize",
    "Slice", "Split", "Tile", "TopK",
}  # fmt: skip
BOTH = ELEMENTWISE | WITH_CONSTANTS | {
    "ArgMax", "ArgMin", "AveragePool", "Concat", "Conv", "DepthToSpace", "Gather", "GatherElements", "Gemm",
    "GridSample", "Identity", "MatMul", "MaxPool", "Softmax", "Transpose",
}  # fmt: skip
OPS = {
    "coreml": BOTH | {"Atanh", "Cosh", "GatherND", "ScatterElements", "ScatterND", "Sinh"},
    "coreml-torch": BOTH,
}


def clip(node: ir.Node, build: Builder) -> ir.Value | None:
    """Core ML's clip takes floats, and two constant bounds, which must fit in fp16."""
    x, low, high = source(node), operand(node, 1), operand(node, 2)
    bounds = [constant(low), constant(high)]
    if dtype(x).kind == "f" and all(bound is not None and abs(bound) <= FP16_MAX for bound in bounds):
        return None
    return clip_by_max_and_min(node, build)


def prelu(node: ir.Node, build: Builder) -> ir.Value | None:
    """Core ML's prelu takes an image and one constant slope a channel."""
    x, slope = operands(node)
    content, dims = constant(slope), shape(x)
    if content is not None and content.size == 1:
        return build("LeakyRelu", x, alpha=float(content.item()))
    if content is not None and len(dims) == 4 and shape(slope) in ([dims[1], 1, 1], [1, dims[1], 1, 1]):
        return None
    return build("Add", build("Relu", x), build("Mul", build("Min", x, 0.0), slope))


def where(node: ir.Node, build: Builder) -> ir.Value | None:
    """coremltools works out the result's shape without the condition's."""
    condition, chosen, other = operands(node)
    dims = shape(node.outputs[0])
    if list(np.broadcast_shapes(shape(chosen), shape(other))) == dims:
        return None
    return build("Where", condition, chosen, build("Expand", other, dims))


def depth_to_space(node: ir.Node, build: Builder) -> ir.Value | None:
    """Both routes have the order CRD, which is PyTorch's pixel shuffle."""
    if attribute(node, "mode", "DCR") == "CRD":
        return None
    x, block = source(node), attribute(node, "blocksize")
    batch, channels, height, width = shape(x)
    swapped = build.transpose(build.reshape(x, [batch, block**2, channels // block**2, height, width]), [0, 2, 1, 3, 4])
    return build("DepthToSpace", build.reshape(swapped, shape(x)), blocksize=block, mode="CRD")


def conv(node: ir.Node, build: Builder) -> None:
    before, after = window_pads(node, Window.of(node).overhang)
    set_attributes(node, auto_pad=None, pads=[*before.tolist(), *after.tolist()])


def conv_transpose(node: ir.Node, build: Builder) -> ir.Value | None:
    before, after = transposed_crops(node)
    if (before == after).all():
        set_attributes(node, auto_pad=None, output_shape=None, output_padding=None, pads=before.tolist() * 2)
        return None
    return cropped_conv_transpose(node, build)


def pool(node: ir.Node, build: Builder) -> ir.Value | list[ir.Value] | None:
    """Leaves only even padding of at most half a window, and no `ceil_mode`, which runtimes read differently."""
    window = Window.of(node)
    if len(node.outputs) > 1:
        return maximum_with_indices(node, build)
    before, declared = window_pads(node, window.overhang)
    needed = np.maximum(window.overhang - before, 0)
    if (window.span != window.kernel).any():
        return dilated_maximum(node, window, before, build) if node.op_type == "MaxPool" else None
    same_size = (window.source + 2 * before - window.kernel) // window.strides + 1 == window.result
    if (same_size & (before <= window.kernel // 2) & (needed <= np.minimum(before, declared))).all():
        set_attributes(node, auto_pad=None, ceil_mode=None, dilations=None, storage_order=None)
        set_attributes(node, pads=before.tolist() * 2)
        return None
    return padded_pool(node, build)


def resize(node: ir.Node, build: Builder) -> ir.Value | None:
    """Core ML's own op where that samples at the same points, and otherwise a gather or a matrix product."""
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if NATIVE.of(node) or crops or not has_constants(node):
        return None
    x, dims = source(node), shape(node.outputs[0])
    maps = axis_maps(node)
    if maps and len(dims) == 4 and min(maps) >= 2 and (native := _native(maps, x, dims, build)) is not None:
        return native
    return apply_maps(maps, x, build)


def _native(maps: dict[int, np.ndarray], x: ir.Value, dims: list[int], build: Builder) -> ir.Value | None:
    lengths = {axis: (shape(x)[axis], dims[axis]) for axis in maps}
    forms = [
        ("linear", name, {axis: linear_weights(*pair, name == "align_corners") for axis, pair in lengths.items()})
        for name in ("half_pixel", "align_corners")
    ]
    if all(result % length == 0 for length, result in lengths.values()):
        forms.insert(0, ("nearest", "asymmetric", {axis: repeat_weights(*pair) for axis, pair in lengths.items()}))
    for mode, coordinates, expected in forms:
        if all(np.allclose(maps[axis], expected[axis], rtol=0, atol=SAME_WEIGHT) for axis in maps):
            settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
            result = build("Resize", x, None, None, dims, **settings)
            NATIVE.set(build.added[-1], True)
            return result
    return None


def check_support(adapted: ir.Graph, source: ir.Graph, toolchain: str) -> None:
    """Lists every node that cannot be converted. `source` is the whole model, for suggesting a cut."""
    problems = {origin_of(node): (node.op_type, reason) for node in adapted if (reason := _obstacle(node, toolchain))}
    if problems:
        other = next(name for name in OPS if name != toolchain)
        works = not any(_obstacle(node, other) for node in adapted)
        remedies = [f"`toolchain: {other}` converts all of these."] if works else []
        raise unsupported(
            f"`toolchain: {toolchain}` cannot convert these nodes:", problems, source, "the package", *remedies
        )


def warn_of_computed_weights(adapted: ir.Graph) -> None:
    """coremltools' own tests expect such a convolution to fail on any compute unit but the CPU."""
    if names := [origin_of(node) for node in adapted if node.op_type == "Conv" and not has_constants(node)]:
        warn(
            f"the weights of the convolution(s) {listing(dict.fromkeys(names), 5)} are computed at run time. Core ML "
            "may run these correctly only on the CPU, so load the package with `computeUnits = .cpuOnly`, or `cut` "
            "before them."
        )


def _obstacle(node: ir.Node, toolchain: str) -> str | None:
    with_constants = WITH_CONSTANTS | ({"Conv"} if toolchain == "coreml-torch" else set())
    if (reason := obstacle(node, OPS[toolchain], RULES, with_constants)) is not None:
        return reason
    if has_too_many_axes(node):
        return f"Core ML's tensors have at most {MAX_RANK} axes"
    x = source(node)
    match node.op_type:
        case "Conv" if not has_constants(node, 2):
            return "its bias must be a constant"
        case "Resize" if not NATIVE.of(node):
            return "tf_crop_and_resize"
        case "GridSample" if "cubic" in attribute(node, "mode", "") or len(shape(x)) != 4:
            return "Core ML samples images only, linearly or by the nearest pixel"
        case "AveragePool" if max(attribute(node, "dilations", [1])) > 1:
            return "Core ML's pools have no dilation"
        case "MaxPool" | "LayerNormalization" if len(node.outputs) > 1:
            return "only its first output can be converted"
        case "MaxPool" | "Conv" if dtype(x).kind != "f":
            return "on integers"
    return None


RULES: dict[str, Rule] = {
    **SHARED_RULES,
    **dict.fromkeys(("AveragePool", "MaxPool"), pool),
    "Clip": clip,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DepthToSpace": depth_to_space,
    "PRelu": prelu,
    "Resize": resize,
    "Where": where,
}
