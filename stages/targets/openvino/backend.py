"""OpenVINO as a back end of the default recipe, with the quantizers placed where its kernels want them.

OpenVINO fuses a layer, its activation and the rounding of their result into one kernel. A quantizer between them would
break that up and add error, so only what a layer reads is rounded, as early as the operators that move data allow.
"""

from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.nodes import (
    attribute,
    attributes,
    constant,
    dims,
    float_inputs,
    has_constants,
    kind,
    name_of,
    producer,
    reduced_axes,
    source,
)
from stages.lib.int8.costs import Costs
from stages.lib.int8.draft import keep_cheap_ending_float
from stages.lib.int8.equalization import equalize, smooth
from stages.lib.int8.parameters import MOVING, ROUNDED_BEFORE, QuantParams, Rounded
from stages.lib.int8.qdq import store_in_half
from stages.lib.int8.recipe import Backend, Finishing, Plan
from stages.lib.rewrite.composites import hard_sigmoid
from stages.lib.rewrite.integer_forms import COMMON_FORMS, pools_to_convs
from stages.lib.rewrite.passes import apply_rule, tidy
from stages.lib.step.files import read_json
from stages.targets.openvino.rows import compute_on_rows


def _has_other_pairs(node: ir.Node) -> bool:
    """Its pairs do not run on through a Conv's window, so an odd count of inputs shifts them at each position."""
    weights = layers.weights(node)
    return not layers.is_depthwise(node) and weights.shape[1] % 2 == 1 and weights[0, 0].size > 1


def add_quantizers(editor: Finishing, model: ir.Model, plan: Plan) -> None:
    """`editor` holds a copy of `model`, which `plan` refers to."""
    rounded, passing = _rounded_tensors(model.graph, plan)
    pairs: dict[tuple[ir.Value, QuantParams], ir.Value] = {}

    def rounded_with(before: ir.Node, value: ir.Value, params: QuantParams) -> ir.Value:
        if (value, params) not in pairs:
            parameters = np.float32(params.scale), np.uint8(params.zero)
            name = f"{name_of(value)}/quantize"
            levels = editor.before(before)("QuantizeLinear", value, *parameters, name=name)
            pairs[value, params] = editor.before(before)("DequantizeLinear", levels, *parameters)
        return pairs[value, params]

    for node, copy in zip(model.graph, list(editor.graph), strict=True):
        for index, value in enumerate(node.inputs):
            if node in plan.integer and value is not None and value in rounded:
                params, read = plan.params_of[value], source(copy, index)
                read = read if value.producer() in passing else rounded_with(copy, read, params)
                if node in passing and (joined := plan.params_of[node.outputs[0]]) != params:
                    read = rounded_with(copy, read, joined)
                copy.replace_input_with(index, read)
        ROUNDED_BEFORE.set(copy, node in passing)
        if node in plan.weights:
            _store_weights(editor, copy, plan.weights[node])


def spell_out_hard_sigmoids(editor: Editor) -> None:
    """OpenVINO runs HardSigmoid in a reference kernel. It fuses this form into a layer, also in a hard-swish."""
    for node in [node for node in editor.graph if kind(node) == "HardSigmoid"]:
        apply_rule(editor, hard_sigmoid, node)


def keep_reduced_axes(editor: Editor) -> None:
    """OpenVINO fuses a quantizer into a reduction, and misplaces its channels if the reduction drops an axis."""
    for node in [node for node in editor.graph if kind(node).startswith("Reduce")]:
        if not attribute(node, "keepdims", 1) and source(node).shape is not None and has_constants(node):
            apply_rule(editor, _reduce_and_squeeze, node)


def _reduce_and_squeeze(node: ir.Node, build: Builder) -> ir.Value | None:
    if not (axes := reduced_axes(node)):
        return None
    return build("Squeeze", build(node.op_type, *node.inputs, **attributes(node) | {"keepdims": 1}), axes)


def products_to_convs(editor: Finishing) -> None:
    """Without VNNI, OpenVINO's integer matrix product is slower than the float one, and its 1x1 Conv is quicker.

    The rows lie along the width. Along the height, OpenVINO gives wrong values where a Transpose and a Resize follow.
    """
    for node in [node for node in editor.graph if kind(node) == "Gemm" and node.name in editor.integer]:
        if (shape := dims(node.outputs[0])) is None or shape[0] == 1:
            continue
        weights, build = producer(source(node, 1)), editor.before(node)
        levels = np.moveaxis(np.asarray(constant(source(weights))), layers.output_axis(node), 0)
        kernel = build("DequantizeLinear", levels[..., None, None], source(weights, 1), axis=0)
        image = build("Transpose", build("Reshape", source(node), [1, 1, shape[0], -1]), perm=[0, 3, 1, 2])
        result = build("Conv", image, kernel, source(node, 2))
        producer(result).name, node.name = node.name, None
        editor.replace(node.outputs[0], build("Reshape", build("Transpose", result, perm=[0, 2, 3, 1]), list(shape)))


def _rounded_tensors(graph: ir.Graph, plan: Plan) -> tuple[set[ir.Value], set[ir.Node]]:
    """The tensors that are rounded, and the nodes that only pass such values on."""
    rounded: set[ir.Value] = set()
    passing: set[ir.Node] = set()
    for node in reversed(graph):
        if node not in plan.integer:
            continue
        if kind(node) in (*MOVING, "Concat") and not rounded.isdisjoint(node.outputs):
            passing.add(node)
        if node in passing or layers.has_weights(node):
            rounded.update(float_inputs(node))
    return rounded, passing


def _store_weights(editor: Editor, node: ir.Node, weights: Rounded) -> None:
    axis = layers.output_axis(node)
    stored = weights.levels.T if axis else weights.levels, weights.scales
    node.replace_input_with(1, editor.before(node)("DequantizeLinear", *stored, name=f"{node.name}/weights", axis=axis))
    if kind(node) != "MatMul":
        editor.set_input(node, 2, weights.bias)


OPENVINO = Backend(
    passes=[
        *COMMON_FORMS,
        equalize,  # After the passes that make Convs and Gemms, and while PRelu and the pools are still whole.
        smooth,
        keep_cheap_ending_float,
        pools_to_convs,
        tidy,
    ],
    costs=partial(Costs, table=read_json(Path(__file__).with_name("costs.json"))),
    writer=add_quantizers,
    finishing=[store_in_half, products_to_convs, spell_out_hard_sigmoids, compute_on_rows, keep_reduced_axes],
    rounds_results=False,
    needs_7_bits=_has_other_pairs,
    scales_anywhere=True,
    # It widens the weights of a matrix product anew in each run, which doubles its time.
    stores_8_bits=lambda node: kind(node) == "Conv",
)
