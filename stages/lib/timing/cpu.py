"""The CPU that the timings hold for."""

import platform
import re
from pathlib import Path


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*:\s*(.+)$", info.read_text() if info.is_file() else "", re.MULTILINE)
    name = named[1] if named else platform.processor() or platform.machine()
    return " ".join(re.sub(r"\((R|TM)\)|\b(CPU|Processor)\b", "", name).split())


def int8_kernels_saturate() -> bool:
    """Found by running the largest products, since a CPU's flags do not say which kernel the runtime picks."""
    import numpy as np
    import onnx_ir as ir

    from stages.lib.graph.runtime import Session

    activations, weights = np.full((8, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    source = ir.val("activations", ir.DataType.UINT8, activations.shape)
    constant = ir.val("weights", const_value=ir.tensor(weights, name="weights"))
    node = ir.node("MatMulInteger", [source, constant], outputs=[ir.val("sums", ir.DataType.INT32, (8, 16))])
    graph = ir.Graph(
        [source], node.outputs, nodes=[node], initializers=[constant], opset_imports={"": 13}, name="probe"
    )
    sums = Session(ir.Model(graph, ir_version=8)).run({"activations": activations})["sums"]
    return not np.array_equal(sums, activations.astype(np.int32) @ weights.astype(np.int32))
