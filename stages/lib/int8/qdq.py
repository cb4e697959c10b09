"""Puts QuantizeLinear and DequantizeLinear around the integer nodes of a copy of the float graph."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import (
    attribute,
    constant,
    escapes,
    is_activation,
    kind,
    name_of,
    operand,
    producer,
    scalar,
    source,
)
from stages.lib.int8.parameters import CLIPPING, MIDDLE, TOP, QuantParams, Rounded, gives_integers, is_exact_gate
from stages.lib.int8.recipe import Finishing, Plan


def write_qdq(editor: Finishing, model: ir.Model, plan: Plan) -> None:
    """`editor` holds a copy of `model`, which `plan` refers to."""
    writer = _Writer(editor, {name_of(value): params for value, params in plan.params_of.items()})
    weights, copies = plan.weights, list(editor.graph)
    for original, node, following in zip(model.graph, copies, [*copies[1:], None], strict=True):
        if original in plan.integer:
            writer.round_inputs(node)
            if original in weights:
                writer.round_weights(node, weights[original])
            if is_exact_gate(original, plan.params_of):
                writer.clip_levels(node)
            elif gives_integers(original, plan.integer):
                writer.round_results(node, following)
        elif original in weights:
            writer.store_compactly(node, weights[original])


def bounds(node: ir.Node) -> tuple[float, float]:
    """Of a Relu or a Clip."""
    low, high = (0.0, None) if kind(node) == "Relu" else (scalar(operand(node, 1)), scalar(operand(node, 2)))
    return -np.inf if low is None else low, np.inf if high is None else high


class _Writer:
    def __init__(self, editor: Finishing, params_of: dict[str, QuantParams]) -> None:
        self.editor, self.params_of, self.recipe = editor, params_of, editor.recipe
        self.rounded: dict[ir.Value, ir.Value] = {}
        self.constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

    def round_inputs(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if value is not None and is_activation(value):
                if value not in self.rounded:
                    self.rounded[value] = self._pair(node, value, self.params_of[name_of(value)])
                node.replace_input_with(index, self.rounded[value])
            elif kind(node) in ("Add", "Mul") and (array := constant(value)) is not None:
                node.replace_input_with(index, self._scalar(node, array))

    def round_results(self, node: ir.Node, following: ir.Node | None) -> None:
        params = self.params_of[name_of(node.outputs[0])]
        saturated = kind(node) in CLIPPING and params.levels(np.array(bounds(node))).tolist() == [0, TOP]
        if saturated and not escapes(source(node)):
            self.editor.replace(node.outputs[0], source(node))
            return
        if kind(node) == "HardSigmoid" and params.zero == 0 and params.levels(1.0) == TOP:
            self._as_saturating_add(node)
        for value in node.outputs:
            readers, result = list(value.uses()), self._pair(following, value, self.params_of[name_of(value)])
            name, value.name = value.name, self.editor.fresh("f")
            result.name, self.rounded[result] = name, result
            for reader, index in readers:
                reader.replace_input_with(index, result)
            for index in [index for index, output in enumerate(self.editor.graph.outputs) if output is value]:
                self.editor.graph.outputs[index] = result

    def round_weights(self, node: ir.Node, weights: Rounded) -> None:
        axis, unsigned = layers.output_axis(node), weights.unsigned or self.recipe.weights == "uint8"
        scales = weights.scales if self.recipe.per_channel else weights.scales[0]
        middle = unsigned * (64 if self.recipe.reduce_range else 128)
        levels = (weights.levels.astype(np.int16) + middle).astype(np.uint8 if unsigned else np.int8)
        zeros = np.full(scales.shape, middle, levels.dtype)
        # Never shared: ONNX Runtime's `session.x64quantprecision` refuses a model whose layers share either.
        stored = [self.editor.store(array, "k") for array in (levels.T if axis else levels, scales, zeros)]
        node.replace_input_with(1, self.editor.before(node)("DequantizeLinear", *stored, name="w", axis=axis))
        if kind(node) != "MatMul" and self.recipe.symmetric and self.recipe.format == "qdq":
            # TensorRT takes biases in float, and rounds them itself.
            self.editor.set_input(node, 2, weights.bias)
        elif kind(node) != "MatMul":
            steps = scales * np.float32(self.params_of[name_of(source(node))].scale)
            bias = np.clip(np.rint(weights.bias / steps), -(2**30), 2**30).astype(np.int32)
            node.resize_inputs(3)
            node.replace_input_with(2, self.editor.before(node)("DequantizeLinear", bias, steps, name="b", axis=0))

    def store_compactly(self, node: ir.Node, weights: Rounded) -> None:
        """The runtime folds the Cast and the Mul as it loads the model."""
        levels, scales = weights.levels, layers.by_row(weights.scales, weights.levels)
        if layers.output_axis(node):
            levels, scales = levels.T, scales.T
        widened = self.editor.before(node)("Cast", levels, name="w", to=ir.DataType.FLOAT.value)
        node.replace_input_with(1, self.editor.before(node)("Mul", widened, scales, name="w"))
        if kind(node) != "MatMul":
            self.editor.set_input(node, 2, weights.bias)

    def clip_levels(self, gate: ir.Node) -> None:
        """A HardSigmoid becomes a Clip of its input's levels, which are then read with the result's parameters."""
        params, build = self.params_of[name_of(gate.outputs[0])], self.editor.before(gate)
        ends = (self._shared(self._signed(params.levels(end))) for end in (0.0, 1.0))
        levels = build("Clip", source(producer(source(gate))), *ends, name="c")
        result = build("DequantizeLinear", levels, *self._parameters(params), name="d")
        self.editor.replace(gate.outputs[0], result)
        self.rounded[result] = result

    def _as_saturating_add(self, node: ir.Node) -> None:
        """The slope goes into the input's scale, and the ends of the result's range do the clipping."""
        params = self.params_of[name_of(source(node))]
        sloped = self._parameters(QuantParams(params.scale * attribute(node, "alpha", 0.2), params.zero))
        levels = source(producer(source(node)))
        node.resize_inputs(2)
        node.replace_input_with(0, self.editor.before(node)("DequantizeLinear", levels, *sloped, name="d"))
        node.replace_input_with(1, self._scalar(node, np.array(attribute(node, "beta", 0.5))))
        node.op_type = "Add"
        node.attributes.clear()

    def _pair(self, before: ir.Node | None, value: ir.Value, params: QuantParams) -> ir.Value:
        parameters = self._parameters(params)
        levels = self.editor.before(before)("QuantizeLinear", value, *parameters, name="q")
        result = self.editor.before(before)("DequantizeLinear", levels, *parameters, name="d")
        result.shape, self.params_of[name_of(result)] = value.shape, params
        return result

    def _scalar(self, before: ir.Node, array: np.ndarray) -> ir.Value:
        """Exactly: it is one step from the zero point."""
        params = QuantParams(abs(array.item()), MIDDLE if self.recipe.symmetric else int(array.item() < 0))
        level = self._signed(np.full(array.shape, params.zero + (-1 if array.item() < 0 else 1)))
        return self.editor.before(before)("DequantizeLinear", level, *self._parameters(params), name="d")

    def _parameters(self, params: QuantParams) -> tuple[ir.Value, ir.Value]:
        return self._shared(np.float32(params.scale)), self._shared(self._signed(np.array(params.zero)))

    def _signed(self, levels: np.ndarray) -> np.ndarray:
        return np.array(levels - 128 * (self.recipe.activation_type == "int8"), self.recipe.activation_type)

    def _shared(self, array: np.ndarray | np.generic) -> ir.Value:
        key = array.dtype.name, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = self.editor.store(array, "k")
        return self.constants[key]


def halved(weights: np.ndarray, channel_axis: int) -> np.ndarray | None:
    """In fp16, unless they would overflow or vanish."""
    with np.errstate(over="ignore"):
        half = weights.astype(np.float16)
    others = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    largest = np.abs(weights).max(axis=others, keepdims=True, initial=0)
    # A pruned channel, far smaller than the rest, may go to zero.
    return half if (np.abs(half - weights) <= np.maximum(largest, largest.max(initial=0) / 1024) / 1024).all() else None


def store_in_half(editor: Finishing) -> None:
    """Halves the stored weights of float layers. The runtime widens them as it loads the model."""
    for node in layers.layers(editor.graph):
        if (
            node.name not in editor.halved
            or (weights := constant(node.inputs[1])) is None
            or weights.dtype != np.float32
        ):
            continue
        if (half := halved(weights, layers.output_axis(node))) is not None:
            node.replace_input_with(1, editor.before(node)("Cast", half, name="w", to=ir.DataType.FLOAT.value))


def strip(editor: Editor) -> None:
    """Drops what nothing reads, and the shapes that a runtime infers anyway: a tenth of a small model's file."""
    editor.tidy()
    for node in editor.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape, value.type = None, None
    for value in editor.graph.initializers.values():
        if not value.is_graph_output():
            value.shape, value.type = None, None
