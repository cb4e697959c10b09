"""onnx2torch, with the ops and versions that it lacks. It finds a converter by an op's exact version.

Each converter takes its op in the form that the rules leave. Shapes and axes become Python numbers, so the trace is
static.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

# Its only uses of torchvision are NonMaxSuppression and RoiAlign, which no route converts, so it is not installed.
sys.modules["torchvision"] = sys.modules["torchvision.ops"] = mock.Mock()
try:
    import onnx2torch
    from onnx2torch.node_converters import registry
    from onnx2torch.utils.common import OnnxMapping, OperationConverterResult
finally:
    del sys.modules["torchvision"], sys.modules["torchvision.ops"]

# Since the last version that onnx2torch knows, up to this opset, these ops have gained only element types, or
# attributes and ranks that the rules take away. A test checks the list against ONNX's schemas.
REVIEWED_OPSET = 29
UNCHANGED = (
    "Acos", "Asin", "Atan", "AveragePool", "Cast", "Conv", "ConvTranspose", "Cos", "DepthToSpace", "Elu", "Equal",
    "Gemm", "HardSigmoid", "Identity", "InstanceNormalization", "IsNaN", "MaxPool",
    "Round", "Sin", "Softplus", "Tan", "Transpose",
)  # fmt: skip


@dataclass(frozen=True)
class Node:
    node: Any
    graph: Any

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def constant(self, index: int) -> Any:
        """The input as an array, or None if it is absent or computed."""
        names = self.node.input_values
        found = self.graph.initializers.get(names[index]) if index < len(names) else None
        return None if found is None else found.to_numpy()

    def integers(self, index: int) -> list[int]:
        values = self.constant(index)
        return [] if values is None else values.reshape(-1).tolist()

    @property
    def input_shape(self) -> list[int]:
        name = self.node.input_values[0]
        if name in self.graph.initializers:
            return list(self.constant(0).shape)
        return [dim.dim_value for dim in self.graph.value_info[name].type.tensor_type.shape.dim]


class Call(torch.nn.Module):
    """A function of the node's first `arity` inputs."""

    def __init__(self, function: Callable[..., Any], arity: int = 1) -> None:
        super().__init__()
        self.function, self.arity = function, arity

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class Picking(Call):
    """Its last result is indices along `axis`."""

    def __init__(self, function: Callable[..., Any], axis: int) -> None:
        super().__init__(function)
        self.axis = axis


def grid_sample(node: Node) -> Call:
    """Version 20 renamed `bilinear` to `linear`."""
    mode = "nearest" if node.attribute("mode") == "nearest" else "bilinear"
    padding, aligned = node.attribute("padding_mode", "zeros"), bool(node.attribute("align_corners", 0))
    return Call(lambda x, grid: functional.grid_sample(x, grid, mode, padding, aligned), 2)


def resize(node: Node) -> Call:
    """Version 18 added `antialias`, `axes` and `keep_aspect_ratio_policy`, and 19 a mode. The rule resolves them."""
    size = node.integers(3)[2:]
    if node.attribute("mode") == "nearest":
        factors = [float(after // before) for before, after in zip(node.input_shape[2:], size, strict=True)]
        return Call(lambda x: functional.interpolate(x, scale_factor=factors, mode="nearest"))
    aligned = node.attribute("coordinate_transformation_mode") == "align_corners"
    return Call(lambda x: functional.interpolate(x, size, mode="bilinear", align_corners=aligned))


def split(node: Node) -> Call:
    """Version 18 added `num_outputs`, which the rule turns into sizes."""
    sizes, axis = node.integers(1), node.attribute("axis", 0)
    return Call(lambda x: torch.split(x, sizes, axis))


def reduction(function: Callable[..., Tensor]) -> Callable[[Node], Call]:
    """Version 18 moved `axes` to an input, and added `noop_with_empty_axes`, which the rule resolves."""

    def convert(node: Node) -> Call:
        rank, keep = len(node.input_shape), bool(node.attribute("keepdims", 1))
        axes = sorted({axis % rank for axis in node.attribute("axes") or node.integers(1) or range(rank)})
        return Call(lambda x: function(x, axes, keep))

    return convert


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in reversed(axes):
        x = torch.prod(x, axis, keep)
    return x


def pad(node: Node) -> Call:
    """Version 18 added `axes` and 19 `wrap`, both of which the rule resolves."""
    last_axis_first = np.reshape(node.integers(1), (2, -1)).T[::-1].ravel().tolist()
    mode, fill = node.attribute("mode", "constant"), node.constant(2)
    if mode == "constant":
        return Call(lambda x: functional.pad(x, last_axis_first, value=0.0 if fill is None else fill.item()))
    *outer, height, width = node.input_shape

    def mirrored(x: Tensor) -> Tensor:
        planes = x if len(outer) <= 2 else x.reshape(1, -1, height, width)
        padded = functional.pad(planes, last_axis_first[:4], "replicate" if mode == "edge" else mode)
        return padded if len(outer) <= 2 else padded.reshape(*outer, height + sum(last_axis_first[2:4]), -1)

    return Call(mirrored)


def reshape(node: Node) -> Call:
    """The rule has spelt out every length, so neither 0 nor `allowzero` is left to read."""
    dims = node.integers(1)
    return Call(lambda x: x.reshape(dims) if dims else x.squeeze())


def sliced(node: Node) -> Call:
    starts, stops, dims = node.integers(1), node.integers(2), node.input_shape
    axes, steps = node.integers(3) or range(len(starts)), node.integers(4) or [1] * len(starts)
    parts, flipped = [slice(None)] * len(dims), []
    for axis, *bounds in zip(axes, starts, stops, steps, strict=True):
        start, stop, step = slice(*bounds).indices(dims[axis])
        if step < 0:
            flipped.append(axis % len(dims))
            start, stop, step = dims[axis] - 1 - start, dims[axis] - 1 - stop, -step
        parts[axis] = slice(start, stop, step)
    return Call(lambda x: (x.flip(flipped) if flipped else x)[tuple(parts)])


def gather(node: Node) -> Call:
    dims, fixed = node.input_shape, node.constant(1)
    axis = node.attribute("axis", 0) % len(dims)
    if fixed is not None and fixed.ndim == 0:
        return Call(lambda x: x.select(axis, int(fixed)))

    def take(x: Tensor, indices: Tensor) -> Tensor:
        rows = indices.reshape(-1)
        rows = rows if fixed is not None else torch.where(rows < 0, rows + dims[axis], rows)
        return x.index_select(axis, rows).reshape([*dims[:axis], *map(int, indices.shape), *dims[axis + 1 :]])

    return Call(take, 2)


def cumulative_sum(node: Node) -> Call:
    axis, exclusive, reverse = node.integers(1)[0], node.attribute("exclusive"), node.attribute("reverse")

    def sums(x: Tensor) -> Tensor:
        result = x.flip([axis]).cumsum(axis).flip([axis]) if reverse else x.cumsum(axis)
        return result - x if exclusive else result

    return Call(sums)


def top_k(node: Node) -> Call:
    count, axis, largest = node.integers(1)[0], node.attribute("axis", -1), bool(node.attribute("largest", 1))
    return Picking(lambda x: tuple(torch.topk(x, count, axis, largest)), axis)


def extremum(function: Callable[..., Tensor]) -> Callable[[Node], Call]:
    def convert(node: Node) -> Call:
        axis, keep = node.attribute("axis", 0), bool(node.attribute("keepdims", 1))
        return Picking(lambda x: function(x, axis, keep), axis)

    return convert


def tile(node: Node) -> Call:
    repeats = node.integers(1)
    return Call(lambda x: x.repeat(repeats))


def prelu(node: Node) -> Call:
    slope = torch.from_numpy(node.constant(1).reshape(-1))
    return Call(lambda x: functional.prelu(x, slope))


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """coremltools would make a truncating division a product with 1/y, which falls short of whole quotients."""
    if x.is_floating_point():
        return x / y
    return torch.div(x.abs(), y.abs(), rounding_mode="floor").to(x.dtype) * (x.sign() * y.sign())


CONVERTERS: dict[str, Callable[[Node], Call]] = {
    "ArgMax": extremum(torch.argmax),
    "ArgMin": extremum(torch.argmin),
    "CumSum": cumulative_sum,
    "Div": lambda node: Call(_divide, 2),
    "Gather": gather,
    "Gelu": lambda node: Call(lambda x: functional.gelu(x, approximate=node.attribute("approximate", "none"))),
    "Greater": lambda node: Call(torch.gt, 2),
    "GreaterOrEqual": lambda node: Call(torch.ge, 2),
    "GridSample": grid_sample,
    "Less": lambda node: Call(torch.lt, 2),
    "LessOrEqual": lambda node: Call(torch.le, 2),
    "Max": lambda node: Call(torch.maximum, 2),
    "Min": lambda node: Call(torch.minimum, 2),
    "PRelu": prelu,
    "Pad": pad,
    "ReduceMax": reduction(torch.amax),
    "ReduceMean": reduction(torch.mean),
    "ReduceMin": reduction(torch.amin),
    "ReduceProd": reduction(_product),
    "ReduceSum": reduction(torch.sum),
    "Reshape": reshape,
    "Resize": resize,
    "Slice": sliced,
    "Split": split,
    "Tile": tile,
    "TopK": top_k,
}


def to_module(model: onnx.ModelProto) -> Any:
    return onnx2torch.convert(model)


def versions(op_type: str) -> list[int]:
    return sorted(
        schema.since_version
        for schema in onnx.defs.get_all_schemas_with_history()
        if (schema.domain, schema.name) == ("", op_type) and schema.since_version <= REVIEWED_OPSET
    )


def _adapted(converter: Callable[[Node], Any]) -> Callable[[Any, Any], Any]:
    def convert(node: Any, graph: Any) -> Any:
        module = converter(Node(node, graph))
        return OperationConverterResult(module, OnnxMapping(node.input_values[: module.arity], node.output_values))

    return convert


_table = registry._CONVERTER_REGISTRY
LAST_KNOWN = {op_type: max(key.version for key in _table if key.operation_type == op_type) for op_type in UNCHANGED}
for _op_type, _last in LAST_KNOWN.items():
    for _version in (version for version in versions(_op_type) if version > _last):
        _table[registry.OperationDescription("", _op_type, _version)] = registry.get_converter(_op_type, _last)
for _op_type, _converter in CONVERTERS.items():
    for _version in versions(_op_type):
        _table[registry.OperationDescription("", _op_type, _version)] = _adapted(_converter)
