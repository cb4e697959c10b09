"""Float nodes that run with channels last, where that spares ONNX Runtime a Transpose or a slow kernel."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.nodes import (
    attribute,
    attribute_values,
    attributes,
    constant,
    dims,
    has_constants,
    image_dims,
    kind,
    operand,
    operands,
    shape,
    sole_reader,
    source,
)
from stages.lib.rewrite.integer_forms import CHANNELS_FIRST, CHANNELS_LAST
from stages.lib.rewrite.passes import each_node

# The runtime is quick where it can copy or interpolate runs of this many values.
_LONG_RUN = 16
_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "LeakyRelu", "Clip", "Exp")
_KEEPING_BLOCKS = (*_ACTIVATIONS, "Add", "Mul", "Concat", "Resize", "MaxPool", "AveragePool")


@each_node("Resize")
def interpolate_channels_last(node: ir.Node, build: Builder) -> ir.Value | None:
    """A bilinear Resize is then several times quicker, unless it would have run in the float Convs' blocked layout."""
    before, after = image_dims(source(node)), image_dims(node.outputs[0])
    if not before or not after or before[:2] != after[:2] or before[1] < _LONG_RUN or not has_constants(node):
        return None
    settings = attribute_values(node)
    if settings.get("mode") != "linear" or settings.get("antialias") or "axes" in settings:
        return None
    if settings.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if not (after[2] % before[2] or after[3] % before[3]) and _is_blocked(source(node)):
        return None
    lists = [constant(operand(node, index)) for index in (2, 3)]
    scales, sizes = (None if each is None or not each.size else each[list(CHANNELS_LAST)] for each in lists)
    # The Reshape keeps the runtime from moving the Transpose past the Resize again.
    x = build("Reshape", build.transpose(source(node), CHANNELS_LAST), [before[axis] for axis in CHANNELS_LAST])
    x = build("Resize", x, None, scales, *([] if sizes is None else [sizes]), **attributes(node))
    return build.transpose(x, CHANNELS_FIRST)


def _is_blocked(value: ir.Value) -> bool:
    """Whether it comes from float Convs, through nodes that keep their layout."""
    pending = [value]
    for each in pending:
        node = each.producer()
        if node is not None and kind(node) == "Conv":
            continue
        if node is None or kind(node) not in _KEEPING_BLOCKS:
            return False
        inputs = operands(node) if kind(node) in ("Add", "Mul", "Concat") else [source(node)]
        if kind(node) == "Mul" and len({*map(dims, inputs)}) > 1:
            return False
        pending += [other for other in inputs if other not in pending]
    return True


@dataclass(frozen=True)
class _View:
    """A tensor, reshaped to `sizes` and then transposed by `order`."""

    sizes: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def shape(self) -> list[int]:
        return [self.sizes[axis] for axis in self.order]

    def plain(self) -> "_View":
        """The same order of values, with the fewest axes."""
        kept = [axis for axis, size in enumerate(self.sizes) if size > 1]
        runs: list[list[int]] = []
        for axis in (axis for axis in self.order if axis in kept):
            if not runs or kept.index(axis) != kept.index(runs[-1][-1]) + 1:
                runs.append([])
            runs[-1].append(axis)
        stored = sorted(runs)
        sizes = (math.prod(self.sizes[axis] for axis in run) for run in stored)
        return _View(tuple(sizes), tuple(map(stored.index, runs)))

    def after(self, first: "_View") -> "_View | None":
        """Both in one. None if they divide the values in ways that do not nest."""
        cuts = sorted({*_products(first.shape), *_products(self.sizes)})
        if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
            return None

        def parts(sizes: Sequence[int]) -> list[range]:
            return [range(*map(cuts.index, ends)) for ends in itertools.pairwise(_products(sizes))]

        given, wanted = parts(first.shape), parts(self.sizes)
        stored = [part for axis in np.argsort(first.order) for part in given[axis]]
        order = (stored.index(part) for axis in self.order for part in wanted[axis])
        return _View(tuple(cuts[part + 1] // cuts[part] for part in stored), tuple(order)).plain()

    def axis_for(self, sizes: Sequence[int], axis: int) -> int | None:
        """The one of its axes that is this axis of the tensor."""
        ends, own = _products(sizes)[axis : axis + 2], _products(self.sizes)
        return next((index for index in range(len(self.sizes)) if own[index : index + 2] == ends), None)

    def with_size(self, axis: int, size: int) -> "_View":
        return replace(self, sizes=(*self.sizes[:axis], size, *self.sizes[axis + 1 :]))


def _products(sizes: Sequence[int]) -> list[int]:
    return [*itertools.accumulate(sizes, operator.mul, initial=1)]


@dataclass(frozen=True)
class _Way:
    """To make a view of a tensor."""

    cost: float
    """The values that it transposes, less those of the Transposes that it makes needless."""
    make: Callable[[Builder], ir.Value]


@each_node("Transpose")
def join_transposes(node: ir.Node, build: Builder) -> ir.Value | None:
    """The runtime cancels no two Transposes across a Reshape, as between a last Gemm and a detector's rows."""
    sizes, order = dims(source(node)), attribute(node, "perm")
    if not sizes or not all(sizes) or order is None:
        return None
    way = _way(build.editor, source(node), _View(tuple(sizes), tuple(order)))
    return way.make(build) if way.cost < math.prod(sizes) / 2 else None


def _way(editor: Editor, value: ir.Value, view: _View) -> _Way:
    plain = view.plain()
    direct = _Way(math.prod(view.sizes) * (len(plain.sizes) > 1), lambda build: _viewed(build, value, plain, view))
    node = value.producer()
    if node is None or not editor.is_free(node, node.op_type) or sole_reader(value) is None:
        return direct
    known = all((sizes := dims(each)) is not None and all(sizes) for each in (*operands(node), *node.outputs))
    earlier = _way_through(editor, node, value, view) if known else None
    return earlier if earlier and earlier.cost < direct.cost else direct


def _viewed(build: Builder, value: ir.Value, moving: _View, view: _View) -> ir.Value:
    if len(moving.sizes) > 1:
        value = build.transpose(build.reshape(value, moving.sizes), moving.order)
    return build.reshape(value, view.shape)


def _way_through(editor: Editor, node: ir.Node, value: ir.Value, view: _View) -> _Way | None:
    op, x = kind(node), source(node)
    if op == "Reshape":
        return _way(editor, x, view)
    if op in _ACTIVATIONS:
        way = _way(editor, x, view)
        return _Way(way.cost, lambda build: build(op, way.make(build), *node.inputs[1:], **attributes(node)))
    if op == "Transpose" and (order := attribute(node, "perm")):
        both = view.plain().after(_View(tuple(shape(x)), tuple(order)))
        if both is None or (len(both.sizes) > 1 and not _moves_long_runs(both)):
            return None
        return _Way(-math.prod(view.sizes) * (len(both.sizes) < 2), lambda build: _viewed(build, x, both, view))
    if op not in ("Concat", "Split"):
        return None
    along = attribute(node, "axis", 0) % len(shape(value))
    if (axis := view.axis_for(shape(value), along)) is None:
        return None
    moved = view.order.index(axis)
    if op == "Concat":
        ways = [_way(editor, each, view.with_size(axis, shape(each)[along])) for each in operands(node)]
        return _Way(
            sum(way.cost for way in ways), lambda build: build(op, *(way.make(build) for way in ways), axis=moved)
        )
    whole = _way(editor, x, view.with_size(axis, shape(x)[along]))
    if whole.cost > -math.prod(shape(x)):
        # Each part would repeat what is left to transpose.
        return None
    start = sum(shape(each)[along] for each in node.outputs[: value.index()])
    return _Way(0, lambda build: build.slice(whole.make(build), moved, start, start + view.sizes[axis]))


def _moves_long_runs(view: _View) -> bool:
    return view.order[-1] == len(view.sizes) - 1 and view.sizes[-1] >= _LONG_RUN
