"""Writes composite operators out in their parts, so that every target sees each layer, and none is left uncounted."""

from typing import Any

import onnx
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Watch
from stages.lib.graph.nodes import source
from stages.prepare import attention, fused
from stages.prepare.naming import Aliases, inline_functions, write_out

# Where no rule applies, these are replaced with their definition in the ONNX standard, which takes more nodes.
BY_DEFINITION = ("Attention", "CausalConvWithState", "LinearAttention", "RotaryEmbedding")
_DEFINITIONS = "edgekiln.definitions"


def expand_composites(model: ir.Model, watch: Watch | None = None) -> Aliases:
    """Needs every tensor's type. The tensors that it adds may have none, so the caller infers shapes again."""
    aliases = write_out(model, {**fused.RULES, **attention.RULES, ("", "CastLike"): _cast_like}, watch)
    for node in list(model.graph):
        if not node.domain and node.op_type in BY_DEFINITION:
            _call_definition(model, node)
    return aliases | inline_functions(model)


def _cast_like(node: ir.Node, build: Builder) -> ir.Value | None:
    """As a plain Cast, it no longer reads an activation, so the cast of a constant can be folded."""
    wanted = source(node, 1).dtype
    return None if wanted is None else build("Cast", source(node), to=int(wanted))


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
    del body.output[len(node.outputs) :]
    for index, part in enumerate(body.node):
        part.name = f"{node.name}/{part.op_type}_{index}"
    function = ir.serde.deserialize_function(body)
    function.opset_imports[""] = opset
    model.functions[function.identifier()] = function
    model.opset_imports[_DEFINITIONS] = 1
    node.domain, node.op_type = _DEFINITIONS, body.name
