"""What an `integer_only` file is meant to compute: the float graph, with fake quantization wherever the file rounds.

The recipe's own simulation leaves decoders, dense layers' results and the parts of a decomposed operator in float, so
it is more accurate than such a file can be. This one takes the ranges and the weights from the recipe's choices, and
nothing from the int8 operators that it is there to check.
"""

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Editor, origin_of, redirect
from stages.lib.graph.nodes import constant, is_activation, kind, name_of
from stages.lib.int8.parameters import MIDDLE, QuantParams
from stages.targets.litert.program import FLOAT, Program, Tensor
from stages.targets.litert.quantizing import FIXED_SCALES, ON_THE_INPUTS_SCALE, Choices, constant_params


def simulation(model: ir.Model, program: Program, choices: Choices) -> ir.Model:
    """`program` is `model` in float operators, with its activations fused."""
    editor = Editor(model.clone())
    params_of = {name: params for tensor, params in _params(program, choices).items() for name in tensor.onnx_names}
    nodes = list(editor.graph)
    for results, following in zip([editor.graph.inputs, *(n.outputs for n in nodes)], [*nodes, None], strict=True):
        if following is not None:
            _round_constants(editor, following, choices)
        for value in results:
            if is_activation(value) and (params := params_of.get(name_of(value))):
                build, pair = editor.before(following), (np.float32(params.scale), np.uint8(params.zero))
                redirect(value, build("DequantizeLinear", build("QuantizeLinear", value, *pair), *pair))
                build.added[0].replace_input_with(0, value)
    return editor.model


def _params(program: Program, choices: Choices) -> dict[Tensor, QuantParams]:
    found = {port.tensor: choices.params(port.tensor) for port in program.inputs if port.tensor.dtype == FLOAT}
    for operator in filter(choices.is_integer, program.operators):
        x, result = operator.inputs[0], operator.outputs[0]
        if fixed := FIXED_SCALES.get(operator.code):
            found[result] = QuantParams(fixed.scales[0], fixed.zero_point + MIDDLE)
        elif operator.code not in ON_THE_INPUTS_SCALE:
            found[result] = choices.params(result)
        elif x in found:
            found[result] = found[x]
    return found


def _round_constants(editor: Editor, node: ir.Node, choices: Choices) -> None:
    for index, array in enumerate(map(constant, node.inputs[:2])):
        if array is None or array.dtype != FLOAT:
            continue
        if layers.has_weights(node) and (rounded := choices.weights.get(origin_of(node))):
            weights = rounded.levels * layers.by_row(rounded.scales, rounded.levels)
            editor.set_input(node, 1, weights.T if layers.output_axis(node) else weights)
            if kind(node) != "MatMul":
                editor.set_input(node, 2, rounded.bias)
        elif layers.has_weights(node) or kind(node) == "ConvTranspose":
            others = tuple(axis for axis in range(array.ndim) if axis != layers.output_axis(node))
            steps = np.maximum(np.abs(array).max(axis=others, keepdims=True) / 127, 1e-15)
            editor.set_input(node, 1, np.rint(array / steps) * steps)
        elif kind(node) in ("Add", "Sub", "Mul", "MatMul", "PRelu"):
            editor.set_input(node, index, _rounded(array))
        elif kind(node) == "Div":
            with np.errstate(divide="ignore"):
                editor.set_input(node, index, 1 / _rounded(1 / array))


def _rounded(array: np.ndarray) -> np.ndarray:
    params = constant_params(np.asarray(array))
    return np.asarray((params.levels(array).astype(FLOAT) - params.zero) * params.scale)
