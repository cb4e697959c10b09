"""Whether ONNX Runtime's optimizer, or an x86 CPU without VNNI, changes what a quantized file computes.

These are checks, and choose nothing.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from stages.lib.convert.compare import AS_ACCURATE, Finding, compare
from stages.lib.graph import layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.difference import MAX_DB
from stages.lib.graph.nodes import (
    ancestors,
    attributes,
    constant,
    descendants,
    float_inputs,
    is_activation,
    kind,
    name_of,
    source,
)
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.int8.weights import LARGEST_PAIR, largest_pairs

MOST_SAMPLES = 16
# Fused kernels round a few values the other way, which at worst is as much noise again as quantizing gave.
_GROSS = replace(AS_ACCURATE, rounding=2.0)
# After one of these, the smallest difference can give another answer altogether.
_JUMPING = {
    *("TopK", "NonMaxSuppression", "NonZero", "ArgMax", "ArgMin", "Hardmax", "Round", "Floor", "Ceil", "Sign"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"),
}
# The input that holds the weights. ConvInteger is absent: it multiplies the other way round, which is exact.
_WEIGHT_INPUTS = {"Conv": 1, "Gemm": 1, "MatMul": 1, "MatMulInteger": 1}
_WEIGHT_INPUTS |= {"QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3, "MatMulIntegerToFloat": 1}
_WEIGHT_INPUTS |= {"DynamicQuantizeMatMul": 1}


def gross_difference(quantized: ir.Model, exact: ir.Model, samples: Iterable[Arrays]) -> tuple[str, float] | None:
    """The tensor that the optimizer changes most, with its SQNR in dB, if rounding cannot explain the change.

    `exact` is the float model, of which `quantized` may be a part. The samples hold the inputs of both.
    """
    names = _compared(quantized, exact)
    if not names:
        return None
    optimized = exact_session(quantized, names)
    plain, reference = (Session(model, optimize=False, fetch=names, arena=False) for model in (quantized, exact))
    written, run, expected = list[Arrays](), list[Arrays](), list[Arrays]()
    gross: list[Finding] = []
    for feeds in itertools.islice(samples, MOST_SAMPLES):
        for results, session in ((written, plain), (run, optimized), (expected, reference)):
            results.append(session.run(feeds))
        gross = [finding for finding in compare(written, run, _GROSS, exact=expected) if not finding.passed]
        # A few values can differ by chance, so a suspicion has to last through more samples.
        if not gross:
            return None
    figures = {each.output: -MAX_DB if each.fault else round(each.difference.sqnr_db, 1) for each in gross}
    return min(figures.items(), key=lambda item: item[1], default=None)


def _compared(quantized: ir.Model, exact: ir.Model) -> list[str]:
    """The float outputs. In place of those that follow a selection, what the selection reads."""
    graph, values = exact.graph, ir.convenience.create_value_mapping(exact.graph, include_subgraphs=False)
    outputs = [values[name_of(value)] for value in quantized.graph.outputs if value.name in values]
    inside = ancestors(outputs)
    jumping = [node for node in graph if node in inside and kind(node) in _JUMPING]
    unsteady = descendants(graph, (value for node in jumping for value in node.outputs)).union(jumping)
    read = [value for node in graph if node in unsteady and node in inside for value in float_inputs(node)]
    present = ir.convenience.create_value_mapping(quantized.graph, include_subgraphs=False)
    found = [
        value
        for value in dict.fromkeys([*outputs, *read])
        if is_activation(value) and value.producer() and value.producer() not in unsteady and value.name in present
    ]
    # Fetching a tensor in the middle of the network would keep the runtime from fusing the nodes around it.
    inner = ancestors(source(node) for node in layers.layers(graph) if node in inside and node not in unsteady)
    return [name_of(value) for value in found if value in outputs or value.producer() not in inner]


def exact_session(model: ir.Model, fetch: list[str] | None = None) -> Session:
    """With the optimizer on, and with the sums that a CPU with VNNI gives."""
    saturates = int8_kernels_saturate() and can_saturate(model)
    return Session(_unshared(model) if saturates else model, fetch=fetch, exact_sums=saturates, arena=fetch is None)


def _unshared(model: ir.Model) -> ir.Model:
    """For exact sums the runtime makes the weights unsigned, which it cannot do if two layers share any part."""
    editor = Editor(model.clone())
    for node in layers.layers(editor.graph):
        stored = source(node, 1).producer()
        if stored is not None and kind(stored) == "DequantizeLinear" and constant(stored.inputs[0]) is not None:
            copies = [constant(value) for value in stored.inputs]
            node.replace_input_with(1, editor.before(node)(stored.op_type, *copies, **attributes(stored)))
    for node in editor.graph:
        for index, value in enumerate(node.inputs):
            array = constant(value)
            if value is not None and array is not None and array.dtype == "int8" and len(value.uses()) > 1:
                node.replace_input_with(index, editor.store(array))
    editor.tidy()
    return editor.model


def int8_kernels_saturate() -> bool:
    """Found by running the largest products, since a CPU's flags do not say which kernel the runtime picks."""
    activations, weights = np.full((8, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    source = ir.val("activations", ir.DataType.UINT8, activations.shape)
    constant = ir.val("weights", const_value=ir.tensor(weights, name="weights"))
    node = ir.node("MatMulInteger", [source, constant], outputs=[ir.val("sums", ir.DataType.INT32, (8, 16))])
    graph = ir.Graph(
        [source], node.outputs, nodes=[node], initializers=[constant], opset_imports={"": 13}, name="probe"
    )
    sums = Session(ir.Model(graph, ir_version=8)).run({"activations": activations})["sums"]
    return not np.array_equal(sums, activations.astype(np.int32) @ weights.astype(np.int32))


def can_saturate(model: ir.Model) -> bool:
    """Whether some input would make one of its layers overflow."""
    for node in model.graph.all_nodes():
        if (weights := _signed_weights(node)) is None or not weights.size or _has_signed_inputs(node):
            continue
        if "Conv" not in node.op_type and not node.attributes.get_int("transB", 0):
            weights = np.swapaxes(weights, -1, -2).reshape(-1, weights.shape[-2])
        if largest_pairs(weights, node.attributes.get_int("group", 1)).max() > LARGEST_PAIR:
            return True
    return False


def _has_signed_inputs(node: ir.Node) -> bool:
    """Signed activations take a slow, exact kernel, except in QDQ, which the runtime makes unsigned on x86."""
    zero_point = node.inputs[2] if node.op_type.startswith("Q") else None
    return zero_point is not None and zero_point.dtype == ir.DataType.INT8


def _signed_weights(node: ir.Node) -> np.ndarray | None:
    value = node.inputs[_WEIGHT_INPUTS[node.op_type]] if node.op_type in _WEIGHT_INPUTS else None
    if value is not None and (source := value.producer()) is not None and source.op_type == "DequantizeLinear":
        value = source.inputs[0]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.dtype == ir.DataType.INT8 and len(tensor.shape) > 1 else None
