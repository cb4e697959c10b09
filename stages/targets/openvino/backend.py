"""OpenVINO as a back end of the default recipe, with the quantizers placed where its kernels want them.

OpenVINO fuses a layer, its activation and the rounding of their result into one kernel. A quantizer between them would
break that up and add error, so only what a layer reads is rounded, as early as the operators that move data allow.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import float_inputs, kind, name_of
from stages.lib.int8.draft import keep_small_layers_float
from stages.lib.int8.equalization import equalize, smooth
from stages.lib.int8.parameters import MOVING, QuantParams
from stages.lib.int8.qdq import Plan
from stages.lib.int8.recipe import Backend
from stages.lib.int8.weights import Rounded
from stages.lib.rewrite.integer_forms import (
    COMMON_FORMS,
    batch_norms_to_convs,
    matmuls_to_gemms,
    pools_to_convs,
)
from stages.lib.rewrite.passes import tidy


def _has_other_pairs(node: ir.Node) -> bool:
    """Its pairs do not run on through a Conv's window, so an odd count of inputs shifts them at each position."""
    weights = layers.weights(node)
    return not layers.is_depthwise(node) and weights.shape[1] % 2 == 1 and weights[0, 0].size > 1


OPENVINO = Backend(
    passes=[
        *COMMON_FORMS,
        batch_norms_to_convs,
        keep_small_layers_float,  # Before `matmuls_to_gemms`, so that these stay as they are.
        matmuls_to_gemms,
        tidy,
        equalize,  # After the passes that make Convs and Gemms, and while PRelu and the pools are still whole.
        smooth,
        pools_to_convs,
        tidy,
    ],
    rounds_results=False,
    needs_7_bits=_has_other_pairs,
)


def add_quantizers(model: ir.Model, plan: Plan) -> None:
    """Turns the float graph that `plan` refers to into a QDQ graph, in place."""
    editor, (rounded, passing) = Editor(model), _rounded_tensors(model.graph, plan)
    pairs: dict[tuple[ir.Value, QuantParams], ir.Value] = {}

    def rounded_with(before: ir.Node, value: ir.Value, params: QuantParams) -> ir.Value:
        if (value, params) not in pairs:
            parameters = np.float32(params.scale), np.uint8(params.zero)
            name = f"{name_of(value)}/quantize"
            levels = editor.before(before)("QuantizeLinear", value, *parameters, name=name)
            pairs[value, params] = editor.before(before)("DequantizeLinear", levels, *parameters)
        return pairs[value, params]

    for node in list(model.graph):
        for index, value in enumerate(node.inputs):
            if node in plan.integer and value is not None and value in rounded:
                params = plan.params_of[value]
                read = value if value.producer() in passing else rounded_with(node, value, params)
                if node in passing and (joined := plan.params_of[node.outputs[0]]) != params:
                    read = rounded_with(node, read, joined)
                node.replace_input_with(index, read)
        if node in plan.weights:
            _store_weights(editor, node, plan.weights[node])
    editor.tidy()


def _rounded_tensors(graph: ir.Graph, plan: Plan) -> tuple[set[ir.Value], set[ir.Node]]:
    """The tensors that are rounded, and the nodes that only pass such values on."""
    rounded: set[ir.Value] = set()
    passing: set[ir.Node] = set()
    for node in reversed(graph):
        if node not in plan.integer:
            continue
        if kind(node) in (*MOVING, "Concat") and not rounded.isdisjoint(node.outputs):
            passing.add(node)
        if node in passing or node in plan.weights:
            rounded.update(float_inputs(node))
    return rounded, passing


def _store_weights(editor: Editor, node: ir.Node, weights: Rounded) -> None:
    axis = layers.output_axis(node)
    stored = weights.levels.T if axis else weights.levels, weights.scales
    node.replace_input_with(1, editor.before(node)("DequantizeLinear", *stored, name=f"{node.name}/weights", axis=axis))
    if kind(node) != "MatMul":
        editor.set_input(node, 2, weights.bias)
