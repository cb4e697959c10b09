"""Writes composite operators out in their parts, so that every target sees each layer, and none is left uncounted."""

from typing import Any

import onnx
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Watch
from stages.lib.graph.nodes import attribute, attributes, constant, has_constants, operands, source
from stages.prepare import attention, fused
from stages.prepare.naming import Aliases, inline_functions, write_out

# Where no rule applies, these are replaced with their definition in the ONNX standard, which takes more nodes.
BY_DEFINITION = ("Attention", "CausalConvWithState", "LinearAttention", "RotaryEmbedding")
_DEFINITIONS = "edgekiln.definitions"


def expand_composites(model: ir.Model, watch: Watch | None = None) -> Aliases:
    """Needs every tensor's type. The tensors that it adds may have none, so the caller infers shapes again."""
    own = {("", "CastLike"): _cast_like, ("", "BatchNormalization"): _batch_norm}
    aliases = write_out(model, {**fused.RULES, **attention.RULES, **own}, watch)
    for node in list(model.graph):
        if not node.domain and node.op_type in BY_DEFINITION:
            _call_definition(model, node)
    return aliases | inline_functions(model)


def _cast_like(node: ir.Node, build: Builder) -> ir.Value | None:
    """As a plain Cast, it no longer reads an activation, so the cast of a constant can be folded."""
    wanted = source(node, 1).dtype
    return None if wanted is None else build("Cast", source(node), to=int(wanted))


def _batch_norm(node: ir.Node, build: Builder) -> ir.Value | None:
    """With a computed mean and variance, which is how tf2onnx writes Keras's LayerNormalization.

    Every pixel is then a channel, and the scale and the bias are a 1 and a 0 for each. Those are not stored.
    """
    x, scale, bias, mean, variance = operands(node)
    if has_constants(node, 3) or attribute(node, "training_mode") or len(node.outputs) > 1 or x.shape is None:
        return None
    if len({value.dtype for value in operands(node)}) > 1:
        return None
    by_channel = [-1] + [1] * (len(x.shape) - 2)
    spread = build("Sqrt", build("Add", build("Reshape", variance, by_channel), attribute(node, "epsilon", 1e-5)))
    result = build("Div", build("Sub", x, build("Reshape", mean, by_channel)), spread)
    for op_type, value, neutral in (("Mul", scale, 1), ("Add", bias, 0)):
        if (content := constant(value)) is None or (content != neutral).any():
            result = build(op_type, result, build("Reshape", value, by_channel))
    return result


def _call_definition(model: ir.Model, node: ir.Node) -> None:
    """Turns the node into the call of a function that holds the standard's definition of it."""
    opset = model.opset_imports[""]
    # onnx's type stubs lack the methods for definitions that depend on the node.
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    for name, declared in schema.attributes.items():
        if name not in node.attributes and declared.default_value.name:
            node.attributes[name] = ir.serde.deserialize_attribute(declared.default_value)
    if schema.has_context_dependent_function:
        types = [onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type for value in node.inputs]
        content = schema.get_context_dependent_function(
            ir.serde.serialize_node(node).SerializeToString(), [each.SerializeToString() for each in types]
        )
        body = onnx.FunctionProto.FromString(content)
    else:
        body = schema.function_body
    if not body.node:
        return
    body.domain, body.name = _DEFINITIONS, f"{node.op_type}{len(model.functions)}"
    # The definition does not compute the outputs that the node leaves out.
    wanted = {name: value for name, value in zip(body.output, node.outputs, strict=False) if value.name}
    body.output[:] = list(wanted)
    for index, part in enumerate(body.node):
        part.name = f"{node.name}/{part.op_type}_{index}"
    function = ir.serde.deserialize_function(body)
    function.opset_imports[""] = opset
    model.functions[function.identifier()] = function
    model.opset_imports[_DEFINITIONS] = 1
    call = ir.node(
        body.name, node.inputs, attributes(node), domain=_DEFINITIONS, num_outputs=len(wanted), name=node.name
    )
    ir.convenience.replace_nodes_and_values(model.graph, node, [node], [call], list(wanted.values()), call.outputs)
