"""Finds what Hailo's compiler is known to refuse, without needing the compiler.

Hailo publishes no full list of ops. These lists come from users' parser logs, so an unlisted op only gets a warning.
"""

from collections import defaultdict

import onnx_ir as ir

from stages.lib.convert.unsupported import unsupported
from stages.lib.declare.errors import listing
from stages.lib.graph.nodes import kind, name_of
from stages.targets.hailo.settings import levels_short_of_images

REJECTED = {"GatherElements", "If", "Loop", "Mod", "NonMaxSuppression", "NonZero", "Scan", "Tile", "TopK"}
QUANTIZED = {"ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear"}
IN_SOME_PATTERNS = {
    *("ArgMax", "Flatten", "Gather", "LSTM", "MatMul", "ReduceMax", "ReduceMean", "Reshape", "Slice", "Softmax"),
    *("DepthToSpace", "SpaceToDepth", "Split", "Squeeze", "Transpose"),
}
COMPILED = {
    *("Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Constant", "Conv", "ConvTranspose", "Div"),
    *("Dropout", "Elu", "Erf", "Gemm", "GlobalAveragePool", "HardSigmoid", "HardSwish", "Identity"),
    *("InstanceNormalization", "LayerNormalization", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Pad", "Relu", "Resize"),
    *("Sigmoid", "Sub", "Tanh"),
}
# The newest opset that each toolchain's compiler is documented to read.
NEWEST_OPSET = {"hailo8": 17, "hailo10": 21}


def preflight(model: ir.Model, toolchain: str = "hailo8") -> tuple[list[str], list[str]]:
    """Errors and warnings about the body, which would go on the chip."""
    nodes = list(model.graph)
    names_by_op: dict[str, list[str | None]] = defaultdict(list)
    for node in nodes:
        names_by_op[f"{node.domain}.{node.op_type}" if node.domain else node.op_type].append(node.name)

    errors, patterns, unknown = [], [], []
    for op, names in sorted(names_by_op.items()):
        where = f"{op} ({listing(names, most=3)})"
        if op in QUANTIZED or "QLinear" in op:
            errors.append(f"{where}: the model is already quantized, and the compiler needs the float one.")
        elif op in IN_SOME_PATTERNS:
            patterns.append(where)
        elif op not in COMPILED | REJECTED:
            unknown.append(where)
    errors += _shape_errors(model.graph)
    if rejected := {
        name_of(node): (node.op_type, "the compiler rejects it") for node in nodes if kind(node) in REJECTED
    }:
        errors.append(str(unsupported("these nodes cannot go on the chip:", rejected, model.graph, "the HEF")))

    warnings = []
    if patterns:
        warnings.append(f"the compiler takes these ops only in some patterns: {'; '.join(patterns)}.")
    if unknown:
        warnings.append(f"these ops are not known to compile: {'; '.join(unknown)}.")
    opset, newest = model.opset_imports.get("", 0), NEWEST_OPSET[toolchain]
    if opset > newest:
        warnings.append(f"the opset is {opset}, and the {toolchain} compiler is documented up to {newest}.")
    return errors, warnings


def findings(body: ir.Model, size_is_guessed: bool, images: int | None) -> tuple[list[str], list[str]]:
    """Errors and warnings for `edgekiln inspect`, which has no settings yet."""
    errors, warnings = preflight(body)
    if size_is_guessed:
        warnings.append("The input's size is open, and the compiler needs it fixed: set `preprocess.size`.")
    return errors, warnings + ([] if images is None else levels_short_of_images(images))


def _shape_errors(graph: ir.Graph) -> list[str]:
    inputs = [value for value in graph.inputs if value.uses()]
    tensors = [*inputs, *(value for node in graph for value in node.outputs)]
    errors = []
    if open_shapes := [value for value in tensors if value.shape is not None and not value.shape.is_static()]:
        found = listing((f"{value.name} {value.shape}" for value in open_shapes), most=3)
        errors.append(
            f"the compiler needs fixed shapes, and these are open: {found}. Set `preprocess.size`, or cut before them."
        )
    for value in inputs:
        batch = value.shape[0] if value.shape is not None and len(value.shape) > 1 else 1
        if isinstance(batch, int) and batch != 1:
            errors.append(
                f"{value.name} has the shape {value.shape}, and the compiler needs a first axis of 1. "
                "Export the model with a batch of 1, or an open one."
            )
    return errors
