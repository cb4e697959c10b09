"""From a rewritten ONNX graph to a float program.

Its inputs and outputs have the source's names and order, with images and maps channels-last.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.convert.unsupported import Problems, obstacle
from stages.lib.graph.builder import origin_of
from stages.lib.graph.nodes import dtype, is_static, kind, name_of, shape
from stages.lib.rewrite.decompose import MAX_RANK, has_too_many_axes
from stages.targets.litert import layers, operators, rules
from stages.targets.litert.program import FLOAT, Port, Program, Tensor
from stages.targets.litert.views import (
    ABSORBED,
    ACTIVATION,
    CHANNELS_LAST,
    Lowering,
    Rule,
    Unsupported,
    View,
    permuted,
    working_type,
)

RULES: dict[str, Rule] = {**layers.RULES, **operators.RULES}
_CONSTANT_ARGUMENTS = {*operators.REDUCTION_CODES, "CumSum", "Pad", "Slice", "Tile", "TopK"}
_READS_A_MAP = {"Conv", "ConvTranspose", "AveragePool", "MaxPool", "DepthToSpace", "SpaceToDepth"}
_REARRANGES = {"Transpose", "Reshape", "MatMul"}
_MOVES = {"Gather", "Reshape", "Slice", "Transpose"}
_SMALLEST_PICTURE = 16


def lower(
    graph: ir.Graph,
    output_names: Sequence[str],
    image_layouts: Mapping[str, str],
    refusal: Callable[[Problems], Exception],
    like: Program | None = None,
) -> Program:
    """The outputs take the order of axes that they have in `like`."""
    lowering, problems = Lowering(), {}
    for value in graph.inputs:
        add_input(value, image_layouts, lowering)
    for node in graph:
        try:
            _lower_node(node, lowering)
        except Unsupported as reason:
            if str(reason):
                problems[origin_of(node)] = node.op_type, str(reason)
            _stand_in_for(node, lowering)
    if problems:
        raise refusal(problems)
    for index, (name, value) in enumerate(zip(output_names, graph.outputs, strict=True)):
        add_output(name, value, like.outputs[index].axes if like else None, lowering)
    lowering.program.drop_unread()
    return lowering.program


def _lower_node(node: ir.Node, lowering: Lowering) -> None:
    if ABSORBED.of(node):
        return
    lowering.start(node)
    if found := ACTIVATION.of(node):
        code, first, position = found
        results: View | Sequence[View] = operators.activation(code, first.inputs[position], lowering)
    elif (reason := obstacle(node, RULES, rules.RULES, _CONSTANT_ARGUMENTS)) is not None:
        raise Unsupported(reason)
    elif has_too_many_axes(node) and node.op_type != "Reshape":
        raise Unsupported(f"LiteRT's operators take at most {MAX_RANK} axes")
    else:
        results = RULES[node.op_type](node, lowering)
    for value, view in zip(node.outputs, [results] if isinstance(results, View) else results, strict=False):
        assert view.shape == tuple(shape(value)), node
        lowering.views[value] = view
        if value.name not in view.tensor.onnx_names:
            view.tensor.onnx_names.append(name_of(value))


def _stand_in_for(node: ir.Node, lowering: Lowering) -> None:
    """So that the nodes after it are checked too."""
    for value in filter(is_static, node.outputs):
        kind = working_type(dtype(value)) if dtype(value).kind in "fiub" else FLOAT
        lowering.views[value] = View.plain(Tensor(tuple(shape(value)), kind))


def add_input(value: ir.Value, image_layouts: Mapping[str, str], lowering: Lowering) -> None:
    name, layout = name_of(value), image_layouts.get(name_of(value))
    axes = tuple(range(len(shape(value))))
    if layout.endswith("chw") if layout else len(axes) == 4 and _is_read_as_a_map(value):
        axes = (*axes[:-3], *axes[-2:], axes[-3])
    inner = working_type(dtype(value))
    tensor = Tensor(permuted(shape(value), axes), FLOAT if layout or inner == FLOAT else dtype(value), [name])
    lowering.program.inputs.append(Port(name, tensor, axes, dtype(value).name))
    if tensor.dtype != inner and not (layout and _is_only_cast_to_float(value)):
        lowering.node = lowering.result = name
        tensor = lowering.add("CAST", [tensor], dtype=inner)
    lowering.views[value] = View(tensor, axes)


def _is_read_as_a_map(value: ir.Value) -> bool:
    found = [value]
    for each in found:
        for node, position in each.uses():
            if kind(node) in _READS_A_MAP and position == 0:
                return True
            if kind(node) not in _REARRANGES:
                found += [other for other in node.outputs if len(other.shape or ()) == 4 and other not in found]
    return False


def _is_only_cast_to_float(value: ir.Value) -> bool:
    """Whether an integer image can be float from the start, which saves two casts."""
    return not value.is_graph_output() and all(
        _is_only_cast_to_float(node.outputs[0])
        if kind(node) in _MOVES and position == 0
        else kind(node) == "Cast" and dtype(node.outputs[0]).kind == "f"
        for node, position in value.uses()
    )


def add_output(name: str, value: ir.Value, axes: tuple[int, ...] | None, lowering: Lowering) -> None:
    view = lowering.view(value)
    if axes is None:
        axes = CHANNELS_LAST if _is_a_map(view) else tuple(range(len(view.axes)))
    lowering.node = lowering.result = name
    tensor, wanted = lowering.arranged(view, axes), FLOAT if dtype(value).kind == "f" else np.dtype(dtype(value))
    if tensor.dtype != wanted:
        tensor = lowering.add("CAST", [tensor], dtype=wanted)
    lowering.program.outputs.append(Port(name, tensor, axes, dtype(value).name))


def _is_a_map(view: View) -> bool:
    """Whether it is channels-first in the source: it arrives with its second axis last, or it is a picture."""
    if len(view.axes) != 4:
        return False
    if view.is_stored_as(range(4)):
        picture = view.shape[1] in (1, 3) and min(view.shape[2:]) >= _SMALLEST_PICTURE
        return picture or view.axes == CHANNELS_LAST
    return view.is_stored_as(CHANNELS_LAST)
