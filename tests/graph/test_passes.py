"""A rule may replace a graph's output with a tensor that the graph already has."""

import itertools

import onnx
import onnx_ir as ir
import pytest

from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import source
from stages.lib.rewrite.decompose import SHARED_RULES, decomposition
from stages.lib.rewrite.passes import each_node, run_passes

DOING_NOTHING = ["Identity(a)", "Dropout(a)", "Reshape(a, same)", "Flatten(a)", "Expand(a, same)"]


def ending_in(node):
    text = f"""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[2, 3] x) => (float[2, 3] y) <int64[2] same = {{2, 3}}, float[2, 3] a> {{
            a = Relu(x)
            y = {node}
        }}
    """
    return ir.from_proto(onnx.parser.parse_model(text))


@pytest.mark.parametrize("node", DOING_NOTHING[1:])
def test_an_output_keeps_its_name(node):
    skip = each_node(node.partition("(")[0])(lambda node, build: source(node))
    model = run_passes(Editor(ending_in(node)), [skip]).model
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert [node.op_type for node in model.graph] == ["Relu", "Identity"]
    assert [value.name for value in model.graph.outputs] == ["y"]


@pytest.mark.parametrize("node", DOING_NOTHING)
def test_a_decomposition_ends_where_the_last_node_does_nothing(node):
    changes = itertools.count()

    def watch(label, model):
        assert next(changes) < 20, "the rules undo each other"

    model = run_passes(Editor(ending_in(node), watch=watch), [decomposition(SHARED_RULES)]).model
    assert [node.op_type for node in model.graph] == ["Relu"]
    assert list(model.graph.outputs) == list(model.graph[0].outputs)
