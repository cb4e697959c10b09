"""From a rewritten ONNX graph to a float program."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from stages.lib.convert.unsupported import Problems
from stages.lib.graph.builder import origin_of
from stages.lib.graph.nodes import dtype, has_constants, is_static, name_of, operands, shape
from stages.lib.rewrite.decompose import MAX_RANK, has_too_many_axes
from stages.targets.litert.lowering import elementwise, layers, moving, ports, reductions
from stages.targets.litert.lowering.views import ABSORBED, ACTIVATION, Lowering, Rule, Unsupported, View, working_type
from stages.targets.litert.program import FLOAT, Program, Tensor

RULES: dict[str, Rule] = {**elementwise.RULES, **layers.RULES, **moving.RULES, **reductions.RULES}
_CONSTANT_ARGUMENTS = {*reductions.CODES, "CumSum", "Pad", "Slice", "Tile", "TopK"}
_KNOWN_BY_SHAPE = ("Shape", "Size", "Range", "ConstantOfShape")


class UnsupportedNodes(Exception):
    def __init__(self, problems: Problems) -> None:
        self.problems = problems


def lower(
    graph: ir.Graph,
    output_names: Sequence[str],
    image_layouts: Mapping[str, str],
    known_operators: Sequence[str] = (),
    like: Program | None = None,
) -> Program:
    """The outputs take the order of axes that they have in `like`."""
    lowering, problems = Lowering(), {}
    for value in graph.inputs:
        ports.add_input(value, image_layouts, lowering)
    for node in graph:
        try:
            _lower_node(node, lowering, known_operators)
        except Unsupported as reason:
            if reason.args:
                problems[origin_of(node)] = node.op_type, str(reason)
            _stand_in_for(node, lowering)
    if problems:
        raise UnsupportedNodes(problems)
    for index, (name, value) in enumerate(zip(output_names, graph.outputs, strict=True)):
        ports.add_output(name, value, like.outputs[index].axes if like else None, lowering)
    lowering.program.drop_unread()
    return lowering.program


def _lower_node(node: ir.Node, lowering: Lowering, known_operators: Sequence[str]) -> None:
    if ABSORBED.of(node):
        return
    lowering.start(node)
    if found := ACTIVATION.of(node):
        code, first, position = found
        results: View | Sequence[View] = elementwise.activation(code, first.inputs[position], lowering)
    else:
        _check_form(node, known_operators)
        results = RULES[node.op_type](node, lowering)
    for value, view in zip(node.outputs, [results] if isinstance(results, View) else results, strict=False):
        assert view.shape == tuple(shape(value)), node
        lowering.views[value] = view
        if value.name not in view.tensor.onnx_names:
            view.tensor.onnx_names.append(name_of(value))


def _check_form(node: ir.Node, known_operators: Sequence[str]) -> None:
    known = node.op_type in (*RULES, *known_operators, *_KNOWN_BY_SHAPE)
    if node.domain:
        raise Unsupported(f"an operator of the domain {node.domain}")
    if node.op_type in ("If", "Loop", "Scan"):
        raise Unsupported("control flow")
    if not all(map(is_static, operands(node))):
        # Only the node where a shape first depends on the data is at fault, unless this one would be anyway.
        raise Unsupported() if known else Unsupported("edgekiln has no conversion for it")
    if not is_static(node.outputs[0]):
        raise Unsupported("its output's shape depends on the data")
    if node.op_type not in RULES:
        raise Unsupported("not with these attributes or inputs" if known else "edgekiln has no conversion for it")
    if has_too_many_axes(node) and node.op_type != "Reshape":
        raise Unsupported(f"LiteRT's operators take at most {MAX_RANK} axes")
    if any(0 in shape(value) for value in node.outputs if is_static(value)):
        raise Unsupported("its result is empty")
    if node.op_type in _CONSTANT_ARGUMENTS and not has_constants(node):
        raise Unsupported("only its first input may be computed")


def _stand_in_for(node: ir.Node, lowering: Lowering) -> None:
    """So that the nodes after it are checked too."""
    for value in filter(is_static, node.outputs):
        kind = working_type(dtype(value)) if dtype(value).kind in "fiub" else FLOAT
        lowering.views[value] = View.plain(Tensor(tuple(shape(value)), kind))
