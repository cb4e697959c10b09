"""Where each ONNX tensor lies in the program.

A tensor keeps whatever order of axes it arrived in, and is transposed only when an operator needs another. So an ONNX
Transpose costs nothing by itself, and a map stays channels-last from one convolution to the next.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Note, origin_of
from stages.lib.graph.nodes import constant, name_of
from stages.targets.litert.program import FLOAT, INT32, Operator, Program, Tensor

CHANNELS_LAST = (0, 2, 3, 1)

ACTIVATION = Note[tuple[str, ir.Node, int]]("activation")
"""On the last node of an activation: LiteRT's operator, and the node and the position at which its input is read."""
ABSORBED = Note[bool]("absorbed")
"""On its other nodes."""
INDICES_IN_RANGE = Note[bool]("indices in range")
RESIZE = Note[tuple[str, tuple[int, ...], dict[str, Any]]]("resize")
"""LiteRT's operator, the order of axes that it needs, and its options."""


class Unsupported(Exception):
    """The message says why, in a few words."""


@dataclass(frozen=True)
class View:
    """Axis `i` of the tensor is axis `axes[i]` of the ONNX tensor."""

    tensor: Tensor
    axes: tuple[int, ...]

    @classmethod
    def plain(cls, tensor: Tensor) -> "View":
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        """The ONNX tensor's."""
        return tuple(self.tensor.shape[self.place(axis)] for axis in range(len(self.axes)))

    def place(self, axis: int) -> int:
        return self.axes.index(axis % len(self.axes))

    def is_stored_as(self, axes: Sequence[int]) -> bool:
        """Whether the values already lie in that order. Axes of length 1 make no difference."""
        shape = self.shape
        return [axis for axis in axes if shape[axis] != 1] == [axis for axis in self.axes if shape[axis] != 1]


Rule = Callable[[ir.Node, "Lowering"], View | Sequence[View]]


def permuted(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in axes)


def working_type(dtype: np.dtype) -> np.dtype:
    """Most of LiteRT's kernels take only float32, int32 and bool."""
    if dtype.kind not in "fiub":
        raise Unsupported(f"tensors of type {dtype}")
    return FLOAT if dtype.kind == "f" else INT32 if dtype.kind in "iu" else dtype


class Lowering:
    """Adds operators to a program, for one ONNX node at a time."""

    def __init__(self) -> None:
        self.program = Program()
        self.views: dict[ir.Value, View] = {}
        self.node, self.result = "", ""
        self._copies: dict[tuple[Tensor, str, tuple[int, ...]], Tensor] = {}
        self._unshaped: dict[Tensor, Tensor] = {}

    def start(self, node: ir.Node) -> None:
        self.node, self.result = origin_of(node), name_of(node.outputs[0])

    def add(
        self,
        code: str,
        inputs: Sequence[Tensor | np.ndarray | Sequence[int]],
        shape: Sequence[int] | None = None,
        dtype: np.dtype | None = None,
        **options: Any,
    ) -> Tensor:
        """The result has the shape and type of the first input, unless they are given. A list is of int32."""
        tensors = [item if isinstance(item, Tensor) else _stored(item) for item in inputs]
        sizes = tuple(map(int, tensors[0].shape if shape is None else shape))
        result = Tensor(sizes, dtype or tensors[0].dtype, [self.result])
        self.program.operators.append(Operator(code, tensors, [result], self.node, options))
        return result

    def view(self, value: ir.Value | None) -> View:
        assert value is not None
        if value not in self.views:
            array = constant(value)
            assert array is not None
            self.views[value] = View.plain(_stored(array))
        return self.views[value]

    def arranged(self, view: View, axes: Sequence[int] | None = None) -> Tensor:
        """The tensor with the ONNX axes in this order, or else in their own."""
        axes = range(len(view.axes)) if axes is None else axes
        shape, order = permuted(view.shape, axes), tuple(view.place(axis) for axis in axes)
        if view.is_stored_as(axes):
            return self.reshaped(view.tensor, shape)
        if view.tensor.data is not None:
            return Tensor.constant(view.tensor.data.transpose(order))
        return self._copy(view.tensor, "TRANSPOSE", order, shape)

    def with_last(self, view: View, axis: int) -> View:
        axis %= len(view.axes)
        axes = (*(other for other in view.axes if other != axis), axis)
        return View(self.arranged(view, axes), axes)

    def reshaped(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        shape, first = tuple(map(int, shape)), self._unshaped.get(tensor, tensor)
        for candidate in (tensor, first):
            if candidate.shape == shape:
                return candidate
        if first.data is not None:
            return Tensor.constant(first.data.reshape(shape))
        result = self._copy(first, "RESHAPE", shape, shape)
        self._unshaped[result] = first
        return result

    def _copy(self, tensor: Tensor, code: str, argument: tuple[int, ...], shape: Sequence[int]) -> Tensor:
        key = tensor, code, argument
        if key not in self._copies:
            self._copies[key] = self.add(code, [tensor, argument], shape)
            self._copies[key].onnx_names = tensor.onnx_names
        return self._copies[key]


def _stored(content: np.ndarray | Sequence[int]) -> Tensor:
    array = content if isinstance(content, np.ndarray) else np.array(content, np.int64)
    dtype = working_type(array.dtype)
    if dtype == INT32:
        array = np.clip(array.astype(np.int64), -(2**31), 2**31 - 1)
    return Tensor.constant(np.asarray(array, dtype))
