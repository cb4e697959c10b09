"""What each integer layer loses on its own: its input and weights are rounded, and everything before it is exact."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.difference import Difference
from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import attributes, constant, kind, producer
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.graph.walk import name_of
from stages.lib.int8.calibration import Calibration

SAMPLES = 2


def layer_errors(model: ir.Model, qdq: ir.Model, calibration: Calibration) -> dict[str, float]:
    """Signal to noise in dB, by node. It is simulated in float, since INT8 kernels differ from CPU to CPU."""
    editor = Editor(model.clone())
    quantized = {node.name: node for node in layers.layers(qdq.graph)}
    pairs = {}
    for node in layers.layers(editor.graph):
        twin = quantized.get(node.name)
        if twin is not None and all(
            value and kind(value.producer()) == "DequantizeLinear" for value in twin.inputs[:2]
        ):
            exact = [*node.inputs, None]
            operands = [_rounded(editor, exact[index], value) for index, value in enumerate(twin.inputs)]
            result = editor.add(None, node.op_type, operands, **attributes(node))
            pairs[name_of(node)] = name_of(node.outputs[0]), name_of(result)
    if not pairs:
        return {}
    session = Session(editor.model, optimize=False, fetch=[name for pair in pairs.values() for name in pair])

    def compare(values: Arrays) -> list[Difference]:
        results = session.run(values)
        return [Difference().add(results[exact], results[rounded]) for exact, rounded in pairs.values()]

    totals = {name: Difference() for name in pairs}
    for differences in calibration.each(compare, SAMPLES, "layer errors"):
        for total, difference in zip(totals.values(), differences, strict=True):
            total.merge(difference)
    return {name: round(total.sqnr_db, 1) for name, total in totals.items()}


def _rounded(editor: Editor, exact: ir.Value | None, quantized: ir.Value | None) -> ir.Value | None:
    """`exact`, as the quantized graph sees it."""
    if quantized is None or kind(quantized.producer()) != "DequantizeLinear":
        return exact
    node = producer(quantized)
    grid = [constant(value) for value in node.inputs[1:]]
    stored: ir.Value | np.ndarray | None = constant(node.inputs[0])
    if stored is None:
        stored = editor.add(None, "QuantizeLinear", [exact, *grid], dtype=None, **attributes(node))
    return editor.add(None, "DequantizeLinear", [stored, *grid], **attributes(node))
