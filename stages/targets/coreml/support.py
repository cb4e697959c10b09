"""What each route can convert, once the rules have run, and what to do about the rest."""

import onnx_ir as ir

from stages.lib.convert.unsupported import unsupported
from stages.lib.declare.errors import listing
from stages.lib.graph.builder import origin_of
from stages.lib.graph.nodes import attribute, dtype, has_constants, is_static, operands, shape
from stages.lib.rewrite.decompose import ELEMENTWISE, MAX_RANK, REDUCTIONS, has_too_many_axes
from stages.lib.step.console import warn
from stages.targets.coreml.rules import NATIVE, RULES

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


def check_support(adapted: ir.Graph, source: ir.Graph, toolchain: str) -> None:
    """Lists every node that cannot be converted. `source` is the whole model, for suggesting a cut."""
    problems = {origin_of(node): (node.op_type, reason) for node in adapted if (reason := obstacle(node, toolchain))}
    if problems:
        other = next(name for name in OPS if name != toolchain)
        works = not any(obstacle(node, other) for node in adapted)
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


def obstacle(node: ir.Node, toolchain: str) -> str | None:
    op_type, values = node.op_type, operands(node)
    if node.domain:
        return f"an op of the domain {node.domain}"
    if op_type in ("If", "Loop", "Scan"):
        return "control flow"
    if not all(is_static(value) for value in values):
        # Report only the node where a shape first becomes dynamic, unless this operator is unsupported anyway.
        return None if op_type in OPS[toolchain] or _has_rule(op_type) else "no such op"
    if not all(is_static(value) for value in node.outputs):
        return "its output's shape depends on the data"
    if op_type not in OPS[toolchain]:
        return "not in this form" if _has_rule(op_type) else "no such op"
    if has_too_many_axes(node):
        return f"Core ML's tensors have at most {MAX_RANK} axes"
    if any(0 in shape(value) for value in node.outputs):
        return "Core ML has no empty tensors"
    needs_constants = op_type in WITH_CONSTANTS or (op_type, toolchain) == ("Conv", "coreml-torch")
    if needs_constants and not has_constants(node):
        return "only its first input may be computed"
    if op_type == "Conv" and not has_constants(node, 2):
        return "its bias must be a constant"
    return _unsupported_form(node)


def _has_rule(op_type: str) -> bool:
    return op_type in RULES or op_type in ("Shape", "Range", "ConstantOfShape")


def _unsupported_form(node: ir.Node) -> str | None:
    x = operands(node)[0]
    match node.op_type:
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
