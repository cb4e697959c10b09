"""The Hailo-ONNX as Nx AI Cloud expects it: with `chip` metadata, and with the source's own names and shapes."""

import re
from typing import Any

import onnx

from stages.lib.core.console import say, warn
from stages.lib.core.errors import UserError

CHIP = {"hailo8": "hailo", "hailo8l": "hailo-8l"}
# The newest that Hailo's build of ONNX Runtime is known to load.
RUNTIME_OPSET = 16


def prepare_for_nx(model: onnx.ModelProto, arch: str, interface: dict[str, Any]) -> onnx.ModelProto:
    graph = model.graph
    if not any(node.op_type == "HailoOp" for node in graph.node):
        raise UserError("the compiler's ONNX holds no HailoOp, so it would not use the chip. Turn `hailo_onnx` off.")
    for values, sources in ((graph.input, interface["inputs"]), (graph.output, interface["outputs"])):
        _restore(graph, list(values), {source["name"]: source["shape"] for source in sources})
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    model = _for_hailos_runtime(model)
    onnx.helper.set_model_props(model, metadata | {"chip": CHIP[arch]})
    return model


def _for_hailos_runtime(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset > RUNTIME_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, RUNTIME_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            warn(
                f"model.onnx keeps opset {opset}, and Hailo's ONNX Runtime is known to load only up to {RUNTIME_OPSET} "
                f"({str(error).rpartition(': ')[2].strip()}). If it is refused, export the model with that opset."
            )
            return model
        say(f"model.onnx is lowered from opset {opset} to {RUNTIME_OPSET}, for Hailo's ONNX Runtime.")
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return model


def _restore(graph: onnx.GraphProto, values: list[onnx.ValueInfoProto], shapes: dict[str, Any]) -> None:
    """The SDK prefixes the names of what it leaves on the host, numbers the chip's own, and opens some axes."""
    for value in values:
        if value.name not in shapes and (bare := re.sub(r"^(pre|post)_", "", value.name)) in shapes:
            _rename(graph, value.name, bare)
    unknown = [value.name for value in values if value.name not in shapes]
    missing = [name for name in shapes if name not in {value.name for value in values}]
    if len(unknown) == len(missing) == 1 and re.fullmatch(r"(in|out)put\d+", unknown[0]):
        _rename(graph, unknown[0], missing[0])

    for value in values:
        axes, sizes = value.type.tensor_type.shape.dim, shapes.get(value.name) or []
        if len(axes) == len(sizes):
            for axis, size in zip(axes, sizes, strict=True):
                if axis.dim_value <= 0 and isinstance(size, int):
                    axis.dim_value = size


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    taken = {name for node in graph.node for name in node.output} | {tensor.name for tensor in graph.initializer}
    if new in taken:
        _replace(graph, new, f"{new}_inner")
    _replace(graph, old, new)


def _replace(graph: onnx.GraphProto, old: str, new: str) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        if value.name == old:
            value.name = new
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _replace(attribute.g, old, new)
