"""Takes a QDQ model as a source, as quantization-aware training writes it.

The prepared graph is the source without its rounding: weights take the values that their integers stand for, and each
pair of QuantizeLinear and DequantizeLinear becomes a Clip, since its range often does the work of a Relu. The scales
are recorded, and `stages.lib.int8.carrying` puts them back.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph import layers
from stages.lib.graph.builder import Editor, extract, redirect
from stages.lib.graph.nodes import ancestors, attribute, descendants, name_of, operand, operands, producer, source
from stages.lib.graph.prepared import SourceScales
from stages.lib.graph.runtime import Arrays, Session

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
ADVICE = "Set `onnx` to the float model; to score this file beside it, name it in a target's `from`."


def has_quantizers(model: ir.Model) -> bool:
    return any(node.op_type in (QUANTIZE, DEQUANTIZE) for node in model.graph.all_nodes())


def remove_quantizers(model: ir.Model, label: str, *, keep_rounding: bool = False) -> SourceScales:
    """With `keep_rounding`, plain operators round as the source did, which proves that it was read right."""
    editor, graph = Editor(model), model.graph
    varying = descendants(graph, graph.inputs)
    quantizers = [node for node in graph if node.op_type == QUANTIZE and node in varying]
    of_weights = [node for node in graph if node.op_type == DEQUANTIZE and node not in varying]
    parameters = [value for node in (*quantizers, *of_weights) for value in operands(node)[1:]]
    if dynamic := next((value for value in parameters if value.producer() in varying or value.is_graph_input()), None):
        raise UserError(f"{label} computes the scale {dynamic.name!r} as it runs. {ADVICE}")
    arrays = _constants(model, [*parameters, *(node.outputs[0] for node in of_weights)])
    found = SourceScales(tensors={}, weights={})
    for node in of_weights:
        for layer in _layers_of(node.outputs[0], varying):
            found["weights"][name_of(layer)] = arrays[name_of(source(node, 1))].astype(np.float32).ravel().tolist()
        editor.replace_with_constant(node.outputs[0], arrays[name_of(node.outputs[0])])
    for node in quantizers:
        scale, zero = _parameters(node, arrays, label)
        low, high = ((np.array([np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max]) - zero) * scale).astype(
            scale.dtype
        )
        first, *others = _dequantizers(node, label)
        build = editor.before(node)
        result = build("Clip", source(node), low, high, name=f"{node.name}/clip")
        if keep_rounding:
            result = build("Mul", build("Round", build("Div", result, scale)), scale)
        for other in others:
            redirect(other.outputs[0], first.outputs[0])
        editor.replace(first.outputs[0], result)
        if zero.itemsize == 1:
            found["tensors"][name_of(result)] = [float(scale), int(zero) - int(np.iinfo(zero.dtype).min)]
    editor.tidy()
    if left := next((node for node in graph.all_nodes() if node.op_type in (QUANTIZE, DEQUANTIZE)), None):
        raise UserError(f"{label} takes integers, or quantizes inside If or Loop, at the node {left.name!r}. {ADVICE}")
    return found


def _constants(model: ir.Model, values: list[ir.Value]) -> Arrays:
    """Exporters write a scale as a weight, a Constant, or a chain of nodes."""
    found = {name_of(value): value.const_value.numpy() for value in values if value.const_value is not None}
    computed = list(dict.fromkeys(value for value in values if value.const_value is None))
    if not computed:
        return found
    part = extract(model, ancestors(computed), [], computed)
    return found | Session(part, optimize=False, fetch=[*map(name_of, computed)]).run({})


def _layers_of(weights: ir.Value, varying: set[ir.Node]) -> Iterator[ir.Node]:
    for reader, index in weights.uses():
        if reader not in varying:
            yield from _layers_of(reader.outputs[0], varying)
        elif reader.op_type in layers.LAYER_KINDS and index == 1:
            yield reader


def _parameters(node: ir.Node, arrays: Arrays, label: str) -> tuple[np.ndarray, np.ndarray]:
    scale, given = arrays[name_of(source(node, 1))], operand(node, 2)
    stated = ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    zero = np.zeros((), stated.numpy()) if given is None else arrays[name_of(given)]
    if scale.size != 1 or zero.dtype.kind not in "iu":
        raise UserError(
            f"{label} quantizes an activation by channel, or not to 8 or 16 bits, at {node.name!r}. {ADVICE}"
        )
    return scale.reshape(()), zero.reshape(())


def _dequantizers(node: ir.Node, label: str) -> list[ir.Node]:
    """PyTorch writes a Cast between the two."""
    found, pending = [], [node.outputs[0]]
    for value in pending:
        for reader in value.consumers() or [producer(value)]:
            if reader.op_type == DEQUANTIZE and not value.is_graph_output():
                found.append(reader)
            elif reader.op_type in ("Cast", "Identity") and reader is not value.producer():
                pending.append(reader.outputs[0])
            else:
                raise UserError(f"{label} gives integers, or computes on them, at the node {reader.name!r}. {ADVICE}")
    return found
