"""Fits a graph that was exported at one image size to another, or says why that cannot be done.

An exporter can build the size into a graph only through constants and attributes. So each node is visited in turn, with
the shapes that its inputs have at both sizes, and must be one of these:

- a node that reads nothing that depends on the size, or has no constant that could hold it;
- an operator that treats every place of a map alike, whose constants are the same along the axes that change;
- an operator whose constant follows from the shapes: the target of a Reshape, the sizes of a Resize, the window of a
  pool over the whole map, or a decoder's grid, which must be exactly linear in the row and the column.

A changing axis is remembered as runs of factors, such as anchors x rows x columns for each level of a detector, so that
a Reshape or a grid along it can be worked out again. As a check, the same steps must lead back to the source's results.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph.builder import Editor, extract, set_attributes
from stages.lib.graph.nodes import (
    ancestors,
    attribute,
    constant,
    dims,
    integers,
    kind,
    name_of,
    operand,
    operands,
    reads,
    reduced_axes,
    source,
)
from stages.lib.graph.runtime import RuntimeRefusal, Session

Shape = tuple[int, ...]
Side = tuple[int, int]
"""A length at the exported size, and at the new one."""
Runs = tuple[tuple[Side, ...], ...]

BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Mean", "PRelu", "Clip", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or"),
}
SAME_EVERYWHERE = {
    *("Conv", "Gemm", "MatMul", "Einsum", "Pad", "Squeeze", "Unsqueeze", "Dropout", "Split"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization"),
    *("ReduceMean", "ReduceMax", "ReduceMin"),
}
POOLS = ("AveragePool", "MaxPool", "LpPool")
# Their results grow with the size, and the constant that makes up for that cannot be told from any other.
SUMMING = ("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceProd")


class Misfit(Exception):
    """The message goes on from the name of a node."""


def resize(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> Counter[str]:
    """Gives these inputs new shapes, and counts the nodes that had to change. Every shape in the graph is known."""
    resizing = _Resizing(Editor(model), shapes)
    for node in list(model.graph):
        try:
            resizing.visit(node)
        except Misfit as reason:
            raise UserError(f"{node.op_type} {node.name!r} {reason}") from None
    for value, shape in resizing.new.items():
        value.shape = ir.Shape(shape)
    resizing.editor.tidy()
    return resizing.changes


def _refuse(reason: str) -> NoReturn:
    raise Misfit(reason)


class _Resizing:
    def __init__(self, editor: Editor, shapes: Mapping[str, Sequence[int]]) -> None:
        self.editor, self.changes = editor, Counter[str]()
        self.new = {value: tuple(shapes[name_of(value)]) for value in editor.graph.inputs if value.name in shapes}
        """The shapes that differ from those in the graph."""
        self._image = self.sides(next(iter(self.new)))
        self._made_of: dict[Side, set[Runs]] = {}
        convolutions = (node for node in editor.graph if kind(node) in ("Conv", "ConvTranspose"))
        self._in_network = ancestors(source(node) for node in convolutions if math.prod(_old(source(node, 1))) > 64)
        self._rules: dict[str, Callable[[ir.Node], None]] = {
            **dict.fromkeys(BROADCASTING, self._broadcast),
            **dict.fromkeys(POOLS, self._pool),
            **dict.fromkeys(SUMMING, self._sum),
            **dict.fromkeys(("Expand", "Tile"), self._repeat),
            "Reshape": self._reshape,
            "Resize": self._resize,
            "ConvTranspose": self._transposed,
            "Slice": self._slice,
            "Gather": self._gather,
            "Concat": self._concat,
        }

    def shape(self, value: ir.Value) -> Shape:
        return self.new.get(value) or _old(value)

    def sides(self, value: ir.Value) -> list[Side]:
        return list(zip(_old(value), self.shape(value), strict=True))

    def visit(self, node: ir.Node) -> None:
        if kind(node) in ("Mul", "Div", "Clip", "Min") and node not in self._in_network:
            self._refuse_own_size(node)
        is_reached = not self.new.keys().isdisjoint(reads(node))
        if not is_reached and kind(node) not in ("Resize", "Expand"):
            return
        if rule := self._rules.get(kind(node)):
            rule(node)
        elif kind(node) not in SAME_EVERYWHERE and any(constant(value) is not None for value in reads(node)):
            _refuse("has a constant that may hold the exported size.")
        if kind(node) in ("Conv", *POOLS):
            self._refuse_overhang(node)
        for value, shape in zip((each for each in node.outputs if each.name), self._run(node), strict=True):
            if len(shape) != len(_old(value)) or any(
                old == 1 != new for old, new in zip(_old(value), shape, strict=True)
            ):
                _refuse(
                    f"covers a whole map at the exported size, and would give {list(shape)} for {list(_old(value))}."
                )
            if shape != _old(value):
                self.new[value] = shape
        if kind(node) in ("Reshape", "Flatten"):
            self._note_merged(node)

    def _refuse_overhang(self, node: ir.Node) -> None:
        """The runtime would let some of these pass."""
        lengths = self.shape(source(node))[2:]
        kernel = _old(source(node, 1))[2:] if kind(node) == "Conv" else attribute(node, "kernel_shape")
        spans = np.subtract(kernel, 1) * attribute(node, "dilations", 1) + 1
        padded = np.reshape(attribute(node, "pads", [0] * 2 * len(lengths)), (2, -1)).sum(axis=0) + lengths
        if (spans > padded).any() and not attribute(node, "auto_pad", "").startswith("SAME"):
            _refuse(f"has a window of {spans.tolist()}, and its map would be only {list(lengths)}.")

    def _run(self, node: ir.Node) -> list[Shape]:
        """The runtime itself says whether the node takes these shapes, and what it then gives."""
        inputs = [value for value in dict.fromkeys(reads(node)) if constant(value) is None]
        part = extract(self.editor.model, [node], inputs, [value for value in node.outputs if value.name])
        for value in (*part.graph.inputs, *part.graph.outputs):
            value.shape = None
        feeds = {
            name_of(value): np.ones(self.shape(value), value.dtype.numpy() if value.dtype else None) for value in inputs
        }
        try:
            return [array.shape for array in Session(part, optimize=False, arena=False).run(feeds).values()]
        except RuntimeRefusal:
            if kind(node) in ("Gemm", "MatMul"):
                _refuse("is a dense layer with a weight for each place of its map.")
            given = " and ".join(str(list(self.shape(value))) for value in inputs)
            _refuse(f"does not take {given}.{self._step_hint()}")

    def _step_hint(self) -> str:
        (old, _), *_ = changing = [side for side in self._image if side[0] != side[1]]
        maps = (side for value in self.new if len(_old(value)) == 4 for side in self.sides(value) if side[0] != side[1])
        step, rest = divmod(old, min(side for side, _ in maps))
        return f" Try a multiple of {step}." if step > 1 and not rest and any(new % step for _, new in changing) else ""

    def _set(self, node: ir.Node, index: int, array: np.ndarray, what: str) -> None:
        old = source(node, index)
        if not np.array_equal(array, known := constant(old)):  # type: ignore[arg-type]
            assert known is not None
            node.replace_input_with(index, self.editor.store(array.astype(known.dtype), name_of(old)))
            self.changes[what] += 1

    def _refuse_own_size(self, node: ir.Node) -> None:
        """After the last convolution, a factor that equals the size takes boxes to pixels, or from them."""
        sides = np.array([old for old, new in self._image if old != new], float)
        for array in (each for value in reads(node) if (each := constant(value)) is not None and 0 < each.size <= 4):
            for candidates in (sides, 1 / sides):
                if np.isclose(array.reshape(-1, 1), candidates, rtol=1e-6, atol=0).any():
                    _refuse(f"works with {np.unique(array).tolist()}, which looks like the exported size itself.")

    def _runs(self, side: Side) -> Runs:
        if len(known := self._made_of.get(side, {((side,),)})) > 1:
            _refuse(f"works along an axis of {side[0]} places, whose order cannot be told.")
        return next(iter(known))

    def _note(self, side: Side, runs: Runs) -> None:
        if side[0] != side[1] and runs != ((side,),):
            self._made_of.setdefault(side, set()).add(runs)

    def _factors(self, sides: Sequence[Side]) -> list[Side]:
        """Of several axes together. Levels that were joined stay one factor."""
        runs = ((side, self._runs(side)) for side in sides)
        return [factor for side, own in runs for factor in (own[0] if len(own) == 1 else [side]) if factor != (1, 1)]

    def _regrouped(self, node: ir.Node) -> list[list[Side]]:
        """The input's factors that make up each axis of a Reshape's result. Only a fixed factor may be split."""
        pending, groups = self._factors(self.sides(source(node))), []
        for length in _old(node.outputs[0]):
            group: list[Side] = []
            while length > 1:
                old, new = pending.pop(0)
                if old == new:
                    while pending and pending[0][0] == pending[0][1]:
                        old = new = old * pending.pop(0)[0]
                    if (taken := math.gcd(old, length)) != old and taken == length:
                        pending.insert(0, (old // taken,) * 2)
                        old = new = taken
                if length % old:
                    _refuse(f"splits a map into {list(_old(node.outputs[0]))}, which holds only at the exported size.")
                group.append((old, new))
                length //= old
            groups.append(group)
        return groups

    def _reshape(self, node: ir.Node) -> None:
        if constant(source(node, 1)) is not None:
            self._set(
                node, 1, np.array([math.prod(new for _, new in group) for group in self._regrouped(node)]), "reshape"
            )

    def _note_merged(self, node: ir.Node) -> None:
        for side, group in zip(self.sides(node.outputs[0]), self._regrouped(node), strict=True):
            self._note(side, (tuple(group),))

    def _concat(self, node: ir.Node) -> None:
        axis = attribute(node, "axis")
        for index, value in enumerate(parts := operands(node)):
            if constant(value) is not None:
                like = self.sides(next(each for each in parts if each in self.new))
                like[axis] = (_old(value)[axis],) * 2
                self._regrow(node, index, like)
        sides = [self.sides(value)[axis] for value in operands(node)]
        whole = sum(old for old, _ in sides), sum(new for _, new in sides)
        self._note(whole, tuple(run for side in sides for run in self._runs(side)))

    def _broadcast(self, node: ir.Node) -> None:
        rank, like = len(_old(node.outputs[0])), [(length, length) for length in _old(node.outputs[0])]
        for value in (value for value in reads(node) if value in self.new):
            for axis, side in enumerate(self.sides(value), rank - len(_old(value))):
                like[axis] = side if side[0] != side[1] else like[axis]
        for index, given in enumerate(node.inputs):
            if constant(given) is not None:
                self._regrow(node, index, like)

    def _regrow(self, node: ir.Node, index: int, like: Sequence[Side]) -> None:
        array = constant(node.inputs[index])
        assert array is not None
        for axis in range(-array.ndim, 0):
            if (side := like[axis])[0] == array.shape[axis] and side[0] != side[1]:
                runs, last = self._runs(side), np.moveaxis(array, axis, -1)
                ends = np.cumsum([math.prod(old for old, _ in run) for run in runs])
                pieces = [_extended(piece, run) for piece, run in zip(np.split(last, ends[:-1], -1), runs, strict=True)]
                array = np.moveaxis(np.concatenate(pieces, -1), -1, axis)
        self._set(node, index, array, "grid")

    def _pool(self, node: ir.Node) -> None:
        sides = self.sides(source(node))[2:]
        kernel = list(attribute(node, "kernel_shape"))
        is_whole = not any(attribute(node, "pads", ())) and attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
        windows = [
            new if is_whole and length == old else length for length, (old, new) in zip(kernel, sides, strict=True)
        ]
        if windows != kernel:
            set_attributes(node, kernel_shape=windows)
            self.changes["pool"] += 1

    def _sum(self, node: ir.Node) -> None:
        if any(old != new for old, new in (self.sides(source(node))[axis] for axis in reduced_axes(node))):
            _refuse("adds up a whole map, so its result would grow with the size.")

    def _matching(self, wanted: Shape, own: Sequence[Side]) -> Shape:
        """The new lengths of the latest map that had these, or else in proportion to `own`."""
        changing = sum(old != new for old, new in self._image)
        for sides in (self.sides(value) for value in reversed(self.new) if len(_old(value)) == 4):
            for some in (sides[2:], sides[1:3]):
                if tuple(old for old, _ in some) == wanted and sum(old != new for old, new in some) == changing:
                    return tuple(new for _, new in some)
        return tuple(round(length * new / old) for length, (old, new) in zip(wanted, own, strict=True))

    def _spread(self, node: ir.Node) -> list[int]:
        """The new shape of a map that is brought to the size of another."""
        given, shape = self.sides(source(node)), list(_old(node.outputs[0]))
        given = [(1, 1)] * (len(shape) - len(given)) + given
        axes = [axis for axis, (old, _) in enumerate(given) if old != shape[axis]]
        found = self._matching(tuple(shape[axis] for axis in axes), [given[axis] for axis in axes])
        lengths = dict(zip(axes, found, strict=True))
        return [lengths.get(axis, new) for axis, (_, new) in enumerate(given)]

    def _resize(self, node: ir.Node) -> None:
        """A factor holds at any size, unless it is only the ratio of two sizes, as from 1 or up to the image's."""
        given, shape = self.sides(source(node)), self._spread(node)
        axes = list(attribute(node, "axes", range(len(shape))))
        if (sizes := constant(operand(node, 3))) is not None and sizes.size:
            self._set(node, 3, np.array([shape[axis] for axis in axes]), "resize")
        elif (scales := constant(operand(node, 2))) is not None:
            scales = scales.copy()
            for position, axis in enumerate(axes):
                (old, new), factor = given[axis], max(scales[position], 1 / scales[position])
                is_whole_image = (_old(node.outputs[0])[axis], shape[axis]) in self._image
                if (old == 1 or factor % 1 or is_whole_image) and shape[axis] != int(new * scales[position]):
                    scales[position] = shape[axis] / new
                    if int(new * float(scales[position])) < shape[axis]:
                        scales[position] = np.nextafter(scales[position], np.inf)
            self._set(node, 2, scales, "resize")

    def _transposed(self, node: ir.Node) -> None:
        if stated := list(attribute(node, "output_shape", ())):
            sides = self.sides(source(node))[2:]
            growth = [
                stride * (new - old)
                for stride, (old, new) in zip(attribute(node, "strides", [1] * len(sides)), sides, strict=True)
            ]
            set_attributes(node, output_shape=np.add(stated, [0] * (len(stated) - len(sides)) + growth).tolist())
            self.changes["resize"] += 1

    def _repeat(self, node: ir.Node) -> None:
        """A Tile repeats by factors, which hold at any size."""
        if kind(node) == "Expand" and constant(source(node, 1)) is not None:
            self._set(node, 1, np.array(self._spread(node)), "resize")

    def _slice(self, node: ir.Node) -> None:
        starts, ends = integers(node, 1), integers(node, 2)
        axes, steps = integers(node, 3, range(len(starts))), integers(node, 4, [1] * len(starts))
        for position, (axis, start, step) in enumerate(zip(axes, starts, steps, strict=True)):
            (old, new), end = self.sides(source(node))[axis], ends[position]
            if old != new and not (0 <= start < max(step, 2) and step > 0 and (end >= old or end == -1)):
                _refuse(f"takes the places from {start} to {end} of a map, which holds only at the exported size.")
            ends[position] = max(end, new) if old != new and end >= old else end
        self._set(node, 2, np.array(ends), "slice")

    def _gather(self, node: ir.Node) -> None:
        old, new = self.sides(source(node))[attribute(node, "axis", 0)]
        if old != new and constant(source(node, 1)) is not None:
            _refuse("picks fixed places of a map.")


def _old(value: ir.Value) -> Shape:
    if (shape := dims(value)) is None or not all(isinstance(length, int) for length in shape):
        _refuse("has a tensor whose shape depends on the data.")
    return shape


def _extended(piece: np.ndarray, factors: Sequence[Side]) -> np.ndarray:
    """Its last axis runs over these factors. Along a changing one, it must rise by whole cells or pixels, if at all."""
    array = piece.reshape(*piece.shape[:-1], *(old for old, _ in factors)).astype(np.float64)
    for axis, (old, new) in enumerate(factors, piece.ndim - 1):
        if old != new:
            steps = np.diff(array, axis=axis)
            step = steps.take([0], axis)
            if not (np.array_equal(steps, np.broadcast_to(step, steps.shape)) and np.array_equal(step, step.round())):
                _refuse("has a constant for each place of a map, such as a position embedding or normalised priors.")
            array = array.take([0], axis) + step * np.arange(new).reshape(-1, *[1] * (array.ndim - 1 - axis))
    return array.reshape(*piece.shape[:-1], -1)
