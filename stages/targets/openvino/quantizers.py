"""The shared INT8 recipe's ranges and rounded weights, placed where OpenVINO's kernels want them.

OpenVINO fuses a layer, its activation and the rounding of their result into one kernel. A quantizer between them would
break that up and add error, so only what a layer reads is rounded, as early as the operators that move data allow.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import float_inputs, kind
from stages.lib.graph.walk import name_of
from stages.lib.int8.auto.draft import Plan
from stages.lib.int8.auto.grids import Grid
from stages.lib.int8.auto.placement import MOVING
from stages.lib.int8.auto.rounding import Rounded
from stages.lib.int8.auto.runtimes import Runtime

RUNTIME = Runtime(
    is_onnx_runtime=False, has_float_gemm_results=False, has_float_conv_results=True, pairs_across_window=False
)


def add_quantizers(model: ir.Model, plan: Plan) -> None:
    """Turns the float graph that `plan` refers to into a QDQ graph, in place."""
    editor, (rounded, passing) = Editor(model), _rounded_tensors(model.graph, plan)
    pairs: dict[tuple[ir.Value, Grid], ir.Value] = {}

    def on_grid(before: ir.Node, value: ir.Value, grid: Grid) -> ir.Value:
        if (value, grid) not in pairs:
            parameters = np.float32(grid.scale), np.uint8(grid.zero)
            name = f"{name_of(value)}/quantize"
            levels = editor.add(before, "QuantizeLinear", [value, *parameters], name=name, dtype=ir.DataType.UINT8)
            pairs[value, grid] = editor.add(before, "DequantizeLinear", [levels, *parameters])
        return pairs[value, grid]

    for node in list(model.graph):
        for index, value in enumerate(node.inputs):
            if node in plan.integer and value is not None and value in rounded:
                grid = plan.grids[value]
                read = value if value.producer() in passing else on_grid(node, value, grid)
                if node in passing and (joined := plan.grids[node.outputs[0]]) != grid:
                    read = on_grid(node, read, joined)
                node.replace_input_with(index, read)
        if node in plan.weights:
            _store_weights(editor, node, plan.weights[node])
    editor.tidy()


def _rounded_tensors(graph: ir.Graph, plan: Plan) -> tuple[set[ir.Value], set[ir.Node]]:
    """The tensors that lie on their grids, and the nodes that only pass such values on."""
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
    node.replace_input_with(1, editor.add(node, "DequantizeLinear", stored, name=f"{node.name}/weights", axis=axis))
    if kind(node) != "MatMul":
        editor.set_input(node, 2, weights.bias)
