"""What a source model must be, checked first so that the message can name the cause."""

import onnx
import onnx_ir as ir

from stages.lib.declare.errors import UserError, listing

# What the pinned ONNX Runtime runs.
OLDEST_OPSET, NEWEST_OPSET = 7, 28

_RUNTIME_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
_QUANTIZED = (
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantize",
    "QLinear",
    "QGemm",
    "ConvInteger",
    "MatMulInteger",
    "MatMulNBits",
    "MatMulBnb4",
    "MatMulFpQ4",
    "QAttention",
    "QMoE",
)
# One of ONNX Runtime's own operators multiplies matrices if its name has one of these words.
_LAYER_WORDS = ("Conv", "Gemm", "MatMul", "Attention", "LSTM", "MoE", "DeltaNet", "Search", "Sampling")
_USE_THE_ORIGINAL = "Use the file as it was exported, before ONNX Runtime's optimizer or tools saved it."


def check_supported(model: ir.Model, label: str) -> None:
    opset = model.opset_imports.get("", OLDEST_OPSET)
    if model.ir_version > onnx.IR_VERSION or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise UserError(
            f"{label} has IR version {model.ir_version} and opset {opset}. The toolchain reads IR versions up to "
            f"{onnx.IR_VERSION} and opsets {OLDEST_OPSET} to {NEWEST_OPSET}. Export it at opset 17."
        )
    nodes = [*model.graph.all_nodes(), *(node for function in model.functions.values() for node in function)]
    if quantized := next((node for node in nodes if node.op_type.startswith(_QUANTIZED)), None):
        raise UserError(
            f"{label} is already quantized (it holds {quantized.op_type}). Set `onnx` to the float model; to score "
            "this file beside it, name it in a target's `from`."
        )
    if blocked := next((node for node in nodes if node.domain == "com.microsoft.nchwc"), None):
        raise UserError(
            f"{label} is laid out for one kind of CPU: it holds {blocked.domain}::{blocked.op_type} "
            f"(node {blocked.name!r}). {_USE_THE_ORIGINAL}"
        )
    custom = [n for n in nodes if n.domain not in _RUNTIME_DOMAINS and n.op_identifier() not in model.functions]
    if custom:
        found = listing(f"{node.domain}::{node.op_type} (node {node.name!r})" for node in custom)
        raise UserError(
            f"{label} uses operators that ONNX Runtime lacks: {found}. It cannot be run, so it cannot be checked. "
            "Export it with standard operators, or without that part."
        )


def check_no_hidden_layers(model: ir.Model, label: str) -> None:
    """A layer inside a fused operator would stay in float, and be missing from every count of the arithmetic."""
    fused = [
        f"{node.domain}::{node.op_type} (node {node.name!r})"
        for node in model.graph.all_nodes()
        if node.domain == "com.microsoft" and any(word in node.op_type for word in _LAYER_WORDS)
    ]
    if fused:
        raise UserError(
            f"{label} holds layers in fused operators that edgekiln cannot take apart: {listing(fused)}. "
            f"{_USE_THE_ORIGINAL}"
        )
