"""Adds `input: image` and `nms` to a program. It needs only numpy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stages.targets.litert.axes import join_reshapes
from stages.targets.litert.ports import DETECTED
from stages.targets.litert.program import (
    DETECTION_OPERATOR,
    FLOAT,
    INT8,
    INT32,
    POINTWISE,
    UINT8,
    Operator,
    Port,
    Program,
    Quantization,
    Tensor,
    reshape,
)


@dataclass(frozen=True)
class Normalisation:
    """An input's channels are `matrix` times red, green and blue, plus `offset`."""

    matrix: np.ndarray
    offset: np.ndarray

    def as_quantization(self) -> Quantization | None:
        """That of uint8 levels which stand for the normalised values, if there is one."""
        scale = float(self.matrix[0, 0])
        if scale <= 0 or not np.array_equal(self.matrix, scale * np.eye(3)):
            return None
        zero = round(-self.offset[0] / scale)
        fits = 0 <= zero <= 255 and np.allclose(-self.offset / scale, zero, rtol=0, atol=1e-6)
        return Quantization((float(np.float32(scale)),), zero) if fits else None


@dataclass(frozen=True)
class Wrapping:
    pixels: Mapping[str, Normalisation] = field(default_factory=dict)
    decoder: Program | None = None
    """From the body's outputs to the two tensors that the detection operator reads."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """That operator's."""

    def around(self, body: Program, decodes: bool) -> Program:
        inputs, operators = list(body.inputs), list(body.operators)
        for index, port in enumerate(inputs):
            if port.name in self.pixels:
                first = _from_pixels(port, self.pixels[port.name])
                inputs[index] = Port(port.name, first[0].inputs[0], (0, 1, 2, 3), "uint8", takes_pixels=True)
                operators[:0] = first
        whole = Program(inputs, body.outputs, operators)
        return join_reshapes(_take_first(join_reshapes(self._decoding(whole))) if decodes else whole)

    def _decoding(self, body: Program) -> Program:
        assert self.decoder is not None
        given = {port.name: port.tensor for port in body.outputs}
        joints = [reshape(given[port.name], port.tensor, port.name) for port in self.decoder.inputs]
        boxes, scores = (port.tensor for port in self.decoder.outputs)
        # With these anchors, and scales of 1, a row is centre y, centre x, and the logarithms of height and width.
        anchors = Tensor.constant(np.tile(np.array([0, 0, 1, 1], FLOAT), (boxes.shape[1], 1)))
        most = self.options["max_detections"]
        results = [Tensor(shape, FLOAT) for shape in ((1, most, 4), (1, most), (1, most), (1,))]
        options = {**self.options, **{f"{side}_scale": 1.0 for side in "yxhw"}, "num_classes": scores.shape[2]}
        last = Operator(DETECTION_OPERATOR, [boxes, scores, anchors], results, "nms", options)
        ports = [
            Port(name, each, tuple(range(len(each.shape))), "float32")
            for name, each in zip(DETECTED, results, strict=True)
        ]
        return Program(body.inputs, ports, [*body.operators, *joints, *self.decoder.operators, last])


def _take_first(program: Program) -> Program:
    """Takes rows or columns before a batch axis is dropped, since XNNPACK would copy the whole table to drop it."""
    origins = {each.outputs[0]: each.inputs[0] for each in program.operators if each.code == "RESHAPE"}
    operators = []
    for each in program.operators:
        x, result = each.inputs[0], each.outputs[0]
        if each.code in ("GATHER", "SLICE") and len(x.shape) == 2 and origins.get(x, x).shape == (1, *x.shape):
            part = replace(result, shape=(1, *result.shape))
            if each.code == "GATHER":
                each = replace(each, options={"axis": each.options["axis"] + 1})
            else:
                bounds = (np.insert(np.asarray(each.inputs[1 + first].data), 0, first) for first in (0, 1))
                each = replace(each, inputs=[x, *map(Tensor.constant, bounds)])
            operators.append(replace(each, inputs=[origins[x], *each.inputs[1:]], outputs=[part]))
            each, origins[result] = reshape(part, result, each.node), part
        operators.append(each)
    return program.with_operators(operators)


def _from_pixels(port: Port, wanted: Normalisation) -> list[Operator]:
    """The first reads the pixels, and the last writes the port's tensor."""
    x, node = port.tensor, port.name
    result, shape = replace(x, shape=(1, *x.shape[-3:])), (1, *x.shape[-3:-1], 3)
    code = "DEQUANTIZE" if x.quantization is None else "QUANTIZE"
    if own := wanted.as_quantization():
        return [Operator(code, [Tensor(shape, UINT8, quantization=own)], [result], node), reshape(result, x, node)]
    if x.quantization is None:
        levels = Tensor(shape, FLOAT)
        weights, bias = (Tensor.constant(each.astype(FLOAT)) for each in (wanted.matrix[:, None, None], wanted.offset))
    else:
        levels, steps = Tensor(shape, INT8, quantization=Quantization((1.0,), -128)), np.abs(wanted.matrix).max(1) / 127
        scales = Quantization(tuple(steps.astype(FLOAT).tolist()))
        weights = Tensor.constant(np.rint(wanted.matrix / steps[:, None]).astype(INT8)[:, None, None], scales)
        bias = Tensor.constant(np.rint(wanted.offset / steps).astype(INT32), scales)
    return [
        Operator(code, [Tensor(shape, UINT8, quantization=Quantization((1.0,)))], [levels], node),
        Operator("CONV_2D", [levels, weights, bias], [result], node, POINTWISE),
        reshape(result, x, node),
    ]
