"""Sessions for the runs that shape an artifact, whose results must not depend on the CPU."""

from collections.abc import Sequence

import onnx_ir as ir

from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import attributes, is_activation, source
from stages.lib.graph.runtime import Session

# Their float kernels add in as many lanes as the CPU has. Their double kernels are the same code everywhere.
SUMMED_IN_LANES = ("Softmax", "LogSoftmax")


def portable_session(model: ir.Model, fetch: Sequence[str] | None = None, arena: bool = True) -> Session:
    return Session(portable(model), optimize=False, fetch=fetch, arena=arena)


def portable(model: ir.Model) -> ir.Model:
    """A copy whose tensors have the same names."""
    editor = Editor(model.clone())
    for node in editor.nodes(*SUMMED_IN_LANES):
        if is_activation(source(node)):
            wide = editor.add(node, "Cast", [source(node)], dtype=None, to=ir.DataType.DOUBLE.value)
            result = editor.add(node, node.op_type, [wide], dtype=None, **attributes(node))
            editor.replace(node.outputs[0], editor.add(node, "Cast", [result], to=ir.DataType.FLOAT.value))
    return editor.model
