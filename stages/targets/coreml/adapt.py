"""Rewrites the body for conversion: Core ML's types and names, its inputs and outputs, and the rules for operators."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from stages.lib.declare.preprocess import Preprocess
from stages.lib.graph.builder import Builder, Editor, Watch, origin_of, redirect, set_attributes
from stages.lib.graph.nodes import dtype, is_static
from stages.lib.rewrite.decompose import decomposition
from stages.lib.rewrite.passes import run_passes
from stages.targets.coreml.features import PROBABILITIES, Feature, Features, identifier, unused
from stages.targets.coreml.rules import RULES

WIDE_FLOATS = dict.fromkeys((ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE), ir.DataType.FLOAT)
WIDE_INTEGERS = dict.fromkeys(
    (ir.DataType[name] for name in ("INT8", "UINT8", "INT16", "UINT16", "UINT32", "UINT64")), ir.DataType.INT32
)
MOVING = ("Gather", "Identity", "Reshape", "Slice", "Transpose", "Unsqueeze")


def retype(graph: ir.Graph, types: Mapping[ir.DataType, ir.DataType]) -> None:
    for value in (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)):
        if value.dtype is None or value.dtype not in types:
            continue
        new = types[value.dtype]
        value.type = ir.TensorType(new)
        if value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype(new.numpy()), name=value.name)
        if (node := value.producer()) is not None and node.op_type == "Cast":
            set_attributes(node, to=int(new))


def adapt(body: ir.Model, features: Features, preprocess: Preprocess, watch: Watch | None = None) -> ir.Model:
    """Each node of the result remembers which of the user's nodes it came from: see `origin_of`."""

    def add_features(editor: Editor) -> None:
        retype(editor.graph, WIDE_INTEGERS)
        if all(is_static(value) for value in editor.graph.outputs):
            _add_inputs(editor, features, preprocess)
            _add_outputs(editor, features)

    return run_passes(Editor(body.clone(), watch=watch), [add_features, decomposition(RULES)]).model


def finish(model: ir.Model, features: Features) -> None:
    """Gives each output a node of its own, and everything a name that both converters keep."""
    graph = model.graph
    build = Builder(Editor(model), label="output")
    graph.outputs[:] = [build("Identity", value) for value in graph.outputs]
    ends = [feature.name for feature in features.inputs] + list(features.output_types)
    names = dict(zip((*graph.inputs, *graph.outputs), ends, strict=True))
    taken = set(ends)
    for node in graph:
        node.name = unused(identifier(origin_of(node)), taken)
        for index, value in enumerate(node.outputs):
            names.setdefault(value, unused(node.name, taken) if index else node.name)
    weights = list(graph.initializers.values())
    graph.initializers.clear()
    names |= {value: unused(f"weight_{index}", taken) for index, value in enumerate(weights)}
    for value, name in names.items():
        value.name = name
    graph.initializers.update({names[value]: value for value in weights})


def _add_inputs(editor: Editor, features: Features, preprocess: Preprocess) -> None:
    graph = editor.graph
    for index, feature in enumerate(features.inputs):
        old = graph.inputs[index]
        kind = ir.TensorType(ir.DataType.from_numpy(np.dtype(feature.dtype)))
        value = graph.inputs[index] = ir.Value(name=f"edgekiln_input_{index}", shape=ir.Shape(feature.shape), type=kind)
        build = Builder(editor, graph[0] if len(graph) else None, feature.name)
        if feature.dtype == "float32":
            for each in _only_moved_until_float(old):
                each.type = kind
        if feature.color is not None:
            value = _normalised(value, feature, preprocess, build)
        value = build.cast(build.reshape(value, feature.tensor_shape), dtype(old))
        redirect(old, value)


def _only_moved_until_float(value: ir.Value) -> list[ir.Value]:
    """An integer input and the tensors that only rearrange it, if all can be floats instead, which saves two casts."""
    found = [value]
    for each in found:
        for node, position in each.uses():
            if node.op_type in MOVING and position == 0:
                found.append(node.outputs[0])
            elif node.op_type != "Cast" or dtype(node.outputs[0]).kind != "f":
                return []
    return found


def _normalised(pixels: ir.Value, feature: Feature, preprocess: Preprocess, build: Builder) -> ir.Value:
    """Applies `mean` and `std` with nodes, since Core ML's own image scaling has one factor for all channels."""
    if np.dtype(feature.tensor_dtype).kind == "f":
        for op_type, setting, neutral in (("Sub", preprocess.mean, 0), ("Div", preprocess.std, 1)):
            amounts = np.array(setting, np.float32)
            if (amounts != neutral).any():
                pixels = build(op_type, pixels, amounts.reshape((1, -1, 1, 1) if amounts.size > 1 else ()))
    return pixels if str(feature.layout).endswith("chw") else build.transpose(pixels, [0, 2, 3, 1])


def _add_outputs(editor: Editor, features: Features) -> None:
    graph = editor.graph
    for index, feature in enumerate(features.outputs):
        build, old = Builder(editor, label=feature.name), graph.outputs[index]
        graph.outputs[index] = build.reshape(build.cast(old, np.dtype(feature.dtype)), feature.shape)
        if feature.name == features.scores:
            row = build.reshape(graph.outputs[index], [1, len(features.classes or ())])
            graph.outputs.append(row if is_probability(old) else Builder(editor, label=PROBABILITIES)("Softmax", row))


def is_probability(value: ir.Value | None) -> bool:
    node = value.producer() if value is not None else None
    if node is not None and node.op_type in (*MOVING, "Cast", "Flatten", "Resize", "Split", "Squeeze"):
        return is_probability(node.inputs[0])
    return node is not None and node.op_type in ("Softmax", "Sigmoid")
