"""Turns a float program into one whose chosen operators run in int8."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stages.lib.int8.parameters import QuantParams, Rounded
from stages.targets.litert.finish import FUSED_ACTIVATIONS, WEIGHTED
from stages.targets.litert.layers import stored_weights
from stages.targets.litert.program import FLOAT, INT8, INT32, Operator, Program, Quantization, Tensor

# These give exactly the values that they read, so they run on whatever they are given.
MOVING = {
    "DEPTH_TO_SPACE", "GATHER", "MAX_POOL_2D", "MIRROR_PAD", "PAD", "REDUCE_MAX", "REDUCE_MIN", "RESHAPE",
    "RESIZE_NEAREST_NEIGHBOR", "SLICE", "SPACE_TO_DEPTH", "STRIDED_SLICE", "TILE", "TRANSPOSE", "ARG_MAX", "ARG_MIN",
}  # fmt: skip
# LiteRT requires the result on the input's scale, all inputs on the result's, or a result on a scale of its own choice.
ON_THE_INPUTS_SCALE = MOVING | {"AVERAGE_POOL_2D", "RESIZE_BILINEAR", "PADV2"}
ON_THE_RESULTS_SCALE = {"CONCATENATION", "MAXIMUM", "MINIMUM"}
FIXED_SCALES = {
    "LOGISTIC": Quantization((1 / 256,), -128),
    "SOFTMAX": Quantization((1 / 256,), -128),
    "TANH": Quantization((1 / 128,), 0),
}
_RESCALING = {"ADD", "SUB", "MUL", "MEAN", "SUM", "BATCH_MATMUL", "HARD_SWISH", "LEAKY_RELU", "PRELU", "GELU", "ABS"}
_INTEGER_CODES = {*ON_THE_INPUTS_SCALE, *ON_THE_RESULTS_SCALE, *FIXED_SCALES, *_RESCALING, *FUSED_ACTIVATIONS}
_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class Choices:
    """What the recipe decided, by the names of ONNX nodes and tensors."""

    integer: Collection[str]
    weights: Mapping[str, Rounded]
    params_of: Mapping[str, QuantParams]
    integer_only: bool

    def params(self, tensor: Tensor) -> QuantParams:
        return next(self.params_of[name] for name in tensor.onnx_names if name in self.params_of)

    def is_integer(self, operator: Operator) -> bool:
        """Whether it is to read and write int8."""
        if self.integer_only:
            return has_integer_form(operator)
        # A dense layer gives floats. A change of layout may serve a float layer too, so it follows its input.
        # XNNPACK takes HARD_SWISH and GELU only in float, and makes one table lookup of them and their conversions.
        exempt = operator.code in ("FULLY_CONNECTED", "RESHAPE", "TRANSPOSE", "HARD_SWISH", "GELU")
        return operator.node in self.integer and not exempt and has_integer_form(operator)

    def quantize(self, program: Program) -> Program:
        writer = _Writer(self)
        inputs = list(program.inputs)
        for index, port in enumerate(inputs):
            if self.integer_only and port.tensor.dtype == FLOAT:
                inputs[index] = replace(port, tensor=writer.integer_twin(port.tensor, writer.scale_of(port.tensor)))
        for operator in program.operators:
            writer.node = operator.node
            if self.is_integer(operator) or (operator.code in MOVING and operator.inputs[0] in writer.levels):
                writer.add_integer(operator)
            else:
                writer.add_float(operator)
        outputs = []
        for port in program.outputs:
            writer.node = port.name
            as_levels = self.integer_only and port.tensor.dtype == FLOAT
            outputs.append(replace(port, tensor=(writer.as_levels if as_levels else writer.as_floats)(port.tensor)))
        return Program(inputs, outputs, writer.operators)


def has_integer_form(operator: Operator) -> bool:
    if not any(tensor.dtype == FLOAT for tensor in operator.inputs):
        return False
    if operator.code in WEIGHTED:
        return operator.inputs[1].data is not None and operator.inputs[-1].data is not None
    if operator.code == "DIV":
        return operator.inputs[1].data is not None and bool(operator.inputs[1].data.all())
    return operator.code in _INTEGER_CODES


def constant_params(array: np.ndarray) -> QuantParams:
    finite = array[np.abs(array) < np.finfo(FLOAT).max]
    return QuantParams.over(float(finite.min(initial=0)), float(finite.max(initial=0)))


def _signed(params: QuantParams) -> Quantization:
    return Quantization((params.scale,), params.zero - 128)


class _Writer:
    def __init__(self, choices: Choices) -> None:
        self.choices, self.node = choices, ""
        self.operators: list[Operator] = []
        self.levels: dict[Tensor, Tensor] = {}
        """The int8 tensor that is computed in place of a float one."""
        self._converted: dict[tuple[Tensor, Quantization | None], Tensor] = {}

    def scale_of(self, tensor: Tensor) -> Quantization:
        if tensor.data is not None:
            return _signed(constant_params(tensor.data))
        return _signed(self.choices.params(tensor))

    def integer_twin(self, tensor: Tensor, scale: Quantization) -> Tensor:
        self.levels[tensor] = Tensor(tensor.shape, INT8, quantization=scale)
        return self.levels[tensor]

    def as_levels(self, tensor: Tensor, scale: Quantization | None = None) -> Tensor:
        """On the given scale, or else on its own."""
        given = self.levels.get(tensor, tensor)
        scale = scale or given.quantization or self.scale_of(tensor)
        if given.data is not None:
            return Tensor.constant(scale.levels(given.data), scale)
        return given if given.quantization == scale else self._convert("QUANTIZE", given, scale)

    def as_floats(self, tensor: Tensor) -> Tensor:
        return self._convert("DEQUANTIZE", self.levels[tensor], None) if tensor in self.levels else tensor

    def _convert(self, code: str, tensor: Tensor, scale: Quantization | None) -> Tensor:
        if (tensor, scale) not in self._converted:
            result = self._converted[tensor, scale] = Tensor(tensor.shape, INT8 if scale else FLOAT, quantization=scale)
            self.operators.append(Operator(code, [tensor], [result], self.node))
        return self._converted[tensor, scale]

    def add_float(self, operator: Operator) -> None:
        inputs = [self.as_floats(tensor) for tensor in operator.inputs]
        if operator.code in WEIGHTED and operator.node in self.choices.weights:
            inputs[1], bias = self._weights(operator, None)
            inputs[-1] = Tensor.constant(bias.astype(FLOAT))
            # Given int8 weights, the kernel rounds each row of its input as it runs, and gives floats.
            if operator.node not in self.choices.integer:
                inputs[1] = self._convert("DEQUANTIZE", inputs[1], None)
        self.operators.append(replace(operator, inputs=inputs))

    def add_integer(self, operator: Operator) -> None:
        code, inputs, result = operator.code, list(operator.inputs), operator.outputs[0]
        if code == "DIV":
            code, inputs[1] = "MUL", Tensor.constant(np.asarray(1 / np.asarray(inputs[1].data)))
        shared = self.scale_of(result) if code in ON_THE_RESULTS_SCALE else None
        if code in WEIGHTED:
            position = 2 if code == "TRANSPOSE_CONV" else 0
            inputs[position] = self.as_levels(inputs[position])
            inputs[1], inputs[-1] = self._integer_parameters(operator, inputs[position])
        for index, tensor in enumerate(inputs):
            if tensor.dtype == FLOAT:
                inputs[index] = self.as_levels(tensor, shared)
                shared = inputs[0].quantization if code in ON_THE_INPUTS_SCALE else shared
        if _changes_nothing(code, inputs, result):
            self.levels[result] = inputs[0]
            return
        if result.dtype == FLOAT:
            result = self.integer_twin(result, shared or FIXED_SCALES.get(code) or self.scale_of(result))
        self.operators.append(Operator(code, inputs, [result], operator.node, operator.options))

    def _integer_parameters(self, operator: Operator, x: Tensor) -> tuple[Tensor, Tensor]:
        assert x.quantization is not None
        weights, bias = self._weights(operator, x.quantization.scales[0])
        assert weights.quantization is not None
        steps = np.array(weights.quantization.scales, FLOAT) * np.float32(x.quantization.scales[0])
        levels = np.clip(np.rint(bias / steps), -_LARGEST_BIAS, _LARGEST_BIAS).astype(INT32)
        return weights, Tensor.constant(levels, Quantization(tuple(steps.tolist())))

    def _weights(self, operator: Operator, input_scale: float | None) -> tuple[Tensor, np.ndarray]:
        """As the recipe rounded them, or to the nearest level for a layer that it does not know."""
        axis = 3 if operator.code == "DEPTHWISE_CONV_2D" else 0
        if (rounded := self.choices.weights.get(operator.node)) is not None:
            levels, scales, bias = stored_weights(operator.code, rounded.levels), rounded.scales, rounded.bias
        else:
            exact, bias = (
                np.moveaxis(np.asarray(operator.inputs[1].data), axis, -1),
                np.asarray(operator.inputs[-1].data),
            )
            scales = np.abs(exact).reshape(-1, len(bias)).max(axis=0) / 127
            scales = np.maximum(scales, np.maximum(np.abs(bias) / (input_scale or 1) / _LARGEST_BIAS, 1e-15))
            levels = np.moveaxis(np.rint(exact / scales), -1, axis).astype(INT8)
        return Tensor.constant(levels, Quantization(tuple(scales.astype(FLOAT).tolist()), 0, axis)), bias


def _changes_nothing(code: str, inputs: list[Tensor], result: Tensor) -> bool:
    """A clip at the end of the int8 range, which rounding has already done."""
    bound = inputs[-1].data if code in ("MAXIMUM", "MINIMUM") and inputs[0].shape == result.shape else None
    return bound is not None and bool((bound == (-128 if code == "MAXIMUM" else 127)).all())
