"""A LiteRT graph in plain Python. It passes from the onnx toolchain, which makes it, to the one that saves it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

FLOAT, INT8, INT32, UINT8 = map(np.dtype, ("float32", "int8", "int32", "uint8"))
DETECTION_OPERATOR = "TFLite_Detection_PostProcess"
# The options of a 1x1 CONV_2D.
POINTWISE = {"padding": "VALID", "strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
# The file in scratch in which they pass.
PROGRAMS = "programs.pickle"


@dataclass(frozen=True)
class Quantization:
    """value = scale * (level - zero_point). With several scales, there is one for each position along `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0

    def levels(self, values: np.ndarray) -> np.ndarray:
        """For a single scale."""
        return np.clip(np.rint(values / np.float64(self.scales[0])) + self.zero_point, -128, 127).astype(INT8)


@dataclass(eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    onnx_names: list[str] = field(default_factory=list)
    """The ONNX tensors whose values it holds, by which its range is looked up."""
    data: np.ndarray | None = None
    quantization: Quantization | None = None

    @classmethod
    def constant(cls, array: np.ndarray, quantization: Quantization | None = None) -> "Tensor":
        return cls(array.shape, array.dtype, data=array, quantization=quantization)


@dataclass(eq=False)
class Operator:
    code: str
    """A name in the schema's BuiltinOperator, or `DETECTION_OPERATOR`."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    node: str
    """The ONNX node that it stands for."""
    options: dict[str, Any] = field(default_factory=dict)
    """Fields of the schema's options for this operator. An enum's member is given by name."""


def reshape(x: Tensor, result: Tensor, node: str) -> Operator:
    return Operator("RESHAPE", [x, Tensor.constant(np.array(result.shape, INT32))], [result], node)


@dataclass(eq=False)
class Port:
    """An input or an output. Axis `i` of the tensor is axis `axes[i]` of the ONNX tensor."""

    name: str
    tensor: Tensor
    axes: tuple[int, ...]
    source_dtype: str
    takes_pixels: bool = False
    """Whether its levels are the pixels themselves, whatever they stand for inside."""

    def describe(self) -> dict[str, Any]:
        quantization = None if self.takes_pixels else self.tensor.quantization
        return {
            "name": self.name,
            "shape": list(self.tensor.shape),
            "dtype": self.tensor.dtype.name,
            "layout": "channels-last" if self.takes_pixels or list(self.axes) != sorted(self.axes) else "source",
            "axes": list(self.axes),
            "source_dtype": self.source_dtype,
            "scale": quantization and quantization.scales[0],
            "zero_point": quantization and quantization.zero_point,
        }


@dataclass
class Program:
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    made_by: str = "lower"
    before: "Program | None" = None
    """The pass that made it, and the program that this pass was given. A failed proof goes back through them."""

    def after(self, *passes: Callable[["Program"], "Program"]) -> "Program":
        """A pass leaves the program that it is given as it is."""
        program = self
        for each in passes:
            program = replace(each(program), made_by=each.__name__, before=program)
        return program

    def describe(self) -> dict[str, Any]:
        """What a caller must know to feed the file and to read its results."""
        return {side: [port.describe() for port in getattr(self, side)] for side in ("inputs", "outputs")}

    def reads(self) -> Counter[Tensor]:
        """How often each tensor is read, by an operator or by the caller."""
        read = (tensor for operator in self.operators for tensor in operator.inputs)
        return Counter([*read, *(port.tensor for port in self.outputs)])

    def with_operators(self, operators: list[Operator]) -> "Program":
        """A copy with these, less those that no output needs."""
        result = replace(self, operators=operators)
        result.drop_unread()
        return result

    def drop_unread(self) -> None:
        needed, kept = {port.tensor for port in self.outputs}, []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        self.operators = kept[::-1]
